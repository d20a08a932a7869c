"""Genotypes: people × variants, counting the allele that is not the reference."""
