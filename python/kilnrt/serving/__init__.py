"""Models for Triton Inference Server. All but `repository` runs inside its Python back end, with no torch."""
