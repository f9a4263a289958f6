"""The configuration: HCL text to typed settings, with every mistake reported at its place."""
