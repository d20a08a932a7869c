"""From what a format found to blocks of samples × features: choosing, stacking and matching."""
