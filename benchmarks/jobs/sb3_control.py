"""Stable-Baselines3 with its defaults: PPO balances CartPole, or SAC swings up Pendulum."""

import harness
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy

args = harness.start(steps=3200, algorithm=("ppo", "sac"))
if args.algorithm == "ppo":
    model = PPO("MlpPolicy", "CartPole-v1", seed=args.seed, device="cpu")
    # A round is a rollout and the epochs over it, so a step's time has its share of the rollout.
    period = model.n_epochs * model.n_steps // model.batch_size
    model.learn(total_timesteps=args.steps * model.n_steps // period)
else:
    model = SAC("MlpPolicy", "Pendulum-v1", seed=args.seed, device="cpu")
    period = 3  # The entropy coefficient, the critics and the actor each have an optimizer.
    model.learn(total_timesteps=model.learning_starts + args.steps // period)
reward, _ = evaluate_policy(model, model.get_env(), n_eval_episodes=10)
harness.finish("mean reward", reward, period)
