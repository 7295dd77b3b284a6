"""Proximal policy optimisation (Schulman et al., 2017)."""

from troupe import Algorithm, Step, Value, ops


class PPO(Algorithm):
    """Override `reward`, `advantages` or `losses`.

    In `losses`, `step` also has `advantage`, `value_target` and `old_value`.
    """

    learns_from = "rollouts"
    defaults_of = "ppo"

    def setup(self) -> None:
        self.policy = self.policy_network(value=True)

    def advantages(self, step: Step) -> tuple[Value, Value]:
        """Each step's advantage and its value's target, under the weights that the update starts from."""
        value, next_value = self.policy.value(step.observation), self.policy.value(step.next_observation)
        return ops.gae(
            step, self.reward(step), value, next_value, self.setting("train.gamma"), self.setting("train.lambda")
        )

    def losses(self, step: Step) -> dict[str, Value]:
        """The terms of the loss, which are summed, and each logged under its name."""
        policy = self.act(step.observation)
        log_ratio = ops.log_ratio(policy.log_prob(step.action), step.actor_log_prob)
        ratio, clip = log_ratio.exp(), self.scheduled(self.setting("train.clip"), self.setting("train.clip_schedule"))
        policy_loss = -ops.minimum(ratio * step.advantage, ratio.clamp(1 - clip, 1 + clip) * step.advantage)

        value = self.policy.value(step.observation)
        value_loss = (value - step.value_target) ** 2
        if (most := self.setting("train.value_clip")) is not None:
            held = step.old_value + (value - step.old_value).clamp(-most, most)
            value_loss = ops.maximum(value_loss, (held - step.value_target) ** 2)

        self.log("value_loss", value_loss)
        self.log("entropy", policy.entropy())
        self.log("approx_kl", ratio - 1 - log_ratio)
        self.log("clip_fraction", (ratio - 1).abs() > clip)
        return {
            "policy_loss": policy_loss,
            "value_term": self.setting("train.value_coef") * value_loss,
            "entropy_term": -(self.setting("train.entropy") * policy.entropy()),
        }

    def learn(self, step: Step) -> None:
        with self.once_a_rollout():
            advantage, target = self.advantages(step)
            old_value = self.policy.value(step.observation)
            advantage, target, old_value = self.keep(advantage=advantage, value_target=target, old_value=old_value)
            self.log("value_mean", old_value)
            explained = 1 - (target - old_value).var() / target.var()
            self.log("explained_variance", ops.where(target.var() > 1e-12, explained, float("nan")))
        step.advantage, step.value_target, step.old_value = self.normalised(advantage), target, old_value

        stop = warm_up = None
        if (target_kl := self.setting("train.target_kl")) is not None:
            stop = "approx_kl", 1.5 * target_kl
        if self.setting("train.warmup"):
            warm_up = self.setting("train.value_coef") * (self.policy.value(step.observation, alone=True) - target) ** 2
        self.descend(None, self.losses(step), stop=stop, warm_up=warm_up)
