"""The evaluation of `infer` and `verify`, and the fit of their decision. docs/verification.md has the method."""
