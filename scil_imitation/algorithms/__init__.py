"""The trainers: behavioural cloning, DAgger, GAIL and AIRL, and fine-tuning with PPO."""
