"""GAIL and AIRL with a contrastive loss on the discriminator."""
