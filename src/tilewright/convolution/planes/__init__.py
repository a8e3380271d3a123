"""The forms of `direct` and `fft` for layers whose few channels would leave most of a vector idle."""
