"""Storage of demonstrations, and loaders that sample batches from them."""
