"""Reading the backends' flags and source from their own wheels."""
