"""Low-bit formats: their tensors, their packing, and quantizers that make them. Only torch."""
