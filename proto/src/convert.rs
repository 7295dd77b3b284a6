//! Trajectories and weights, to and from their encoded messages.

use anyhow::{Result, ensure};
use bytemuck::Pod;
use bytes::Bytes;
use prost::Message;
use troupe_common::frames::Frames;
use troupe_common::trajectory::{ActorTime, Episode, Trajectory, TrajectoryShape, WeightsVersion};

use crate::v1;

const _: () = assert!(cfg!(target_endian = "little"), "numbers are sent as they lie in memory");

fn to_bytes<T: Pod>(numbers: &[T]) -> Bytes {
    Bytes::copy_from_slice(bytemuck::cast_slice(numbers))
}

fn to_numbers<T: Pod>(field: &str, bytes: &[u8]) -> Result<Vec<T>> {
    ensure!(bytes.len().is_multiple_of(4), "`{field}` is not a whole number of 32-bit numbers");
    Ok(bytemuck::pod_collect_to_vec(bytes))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    pub version: WeightsVersion,
    pub parameters: Vec<f32>,
    pub mean: Vec<f32>,
    pub scale: Vec<f32>,
}

impl Weights {
    pub fn encode(version: WeightsVersion, parameters: &[f32], mean: &[f32], scale: &[f32]) -> Bytes {
        v1::Weights {
            version: version.0,
            parameters: to_bytes(parameters),
            mean: to_bytes(mean),
            scale: to_bytes(scale),
        }
        .encode_to_vec()
        .into()
    }

    pub fn decode(encoded: Bytes) -> Result<Self> {
        let v1::Weights { version, parameters, mean, scale } = Message::decode(encoded)?;
        Ok(Self {
            version: WeightsVersion(version),
            parameters: to_numbers("parameters", &parameters)?,
            mean: to_numbers("mean", &mean)?,
            scale: to_numbers("scale", &scale)?,
        })
    }
}

pub fn encode_trajectory(t: Trajectory, version: WeightsVersion) -> Bytes {
    let episode = |Episode { score, length, info }| v1::Episode {
        score,
        length,
        info: info.into_iter().map(|(name, value)| v1::Number { name, value }).collect(),
    };
    let message = v1::Trajectory {
        version: version.0,
        frames: t
            .frames
            .into_iter()
            .map(|own| v1::Frames { pixels: own.pixels, stacks: to_bytes(&own.stacks) })
            .collect(),
        observations: t.observations,
        actions: to_bytes(&t.actions),
        log_probs: to_bytes(&t.log_probs),
        rewards: to_bytes(&t.rewards),
        terminated: t.terminated.into(),
        truncated: t.truncated.into(),
        cut_observations: t.cut_observations,
        masks: t.masks.into(),
        end_masks: t.end_masks.into(),
        first_states: to_bytes(&t.first_states),
        cut_states: to_bytes(&t.cut_states),
        last_states: to_bytes(&t.last_states),
        episodes: t.episodes.into_iter().map(episode).collect(),
        snapshot: t.snapshot,
        environment_seconds: t.time.environment,
        inference_seconds: t.time.inference,
    };
    message.encode_to_vec().into()
}

/// A trajectory of `envs` environments that is split and has passed [`TrajectoryShape::check`], and its weights' version.
pub fn decode_trajectory(encoded: Bytes, shape: &TrajectoryShape, envs: usize) -> Result<(Trajectory, WeightsVersion)> {
    let t = v1::Trajectory::decode(encoded)?;
    let episode = |v1::Episode { score, length, info }| Episode {
        score,
        length,
        info: info.into_iter().map(|number| (number.name, number.value)).collect(),
    };
    let seconds = |claimed: f32| if (0.0..1e9).contains(&claimed) { claimed } else { 0.0 };
    let frames = |own: v1::Frames| Ok(Frames { pixels: own.pixels, stacks: to_numbers("stacks", &own.stacks)? });
    let mut trajectory = Trajectory {
        frames: t.frames.into_iter().map(frames).collect::<Result<_>>()?,
        observations: t.observations,
        actions: to_numbers("actions", &t.actions)?,
        log_probs: to_numbers("log_probs", &t.log_probs)?,
        rewards: to_numbers("rewards", &t.rewards)?,
        terminated: t.terminated.to_vec(),
        truncated: t.truncated.to_vec(),
        cut_observations: t.cut_observations,
        masks: t.masks.to_vec(),
        end_masks: t.end_masks.to_vec(),
        first_states: to_numbers("first_states", &t.first_states)?,
        cut_states: to_numbers("cut_states", &t.cut_states)?,
        last_states: to_numbers("last_states", &t.last_states)?,
        episodes: t.episodes.into_iter().map(episode).collect(),
        // A copy, because it is kept long after the rest.
        snapshot: Bytes::copy_from_slice(&t.snapshot),
        time: ActorTime { environment: seconds(t.environment_seconds), inference: seconds(t.inference_seconds) },
    };
    shape.split(&mut trajectory, envs)?;
    shape.check(&trajectory, envs)?;
    Ok((trajectory, WeightsVersion(t.version)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use troupe_common::space::{Space, Spaces};

    use super::*;

    fn shape() -> TrajectoryShape {
        TrajectoryShape::new(
            &Spaces::new(Space::vector(&[0.0], &[1.0]), Space::discrete(2)).with_masks(),
            Vec::new(),
            2,
            1,
        )
    }

    fn sample() -> Trajectory {
        Trajectory {
            observations: to_bytes(&[0.1f32, 0.2, 0.3]),
            actions: vec![1.0, 0.0],
            log_probs: vec![-0.5, 0.0],
            rewards: vec![1.0, 2.0],
            terminated: vec![0, 0],
            truncated: vec![1, 0],
            cut_observations: to_bytes(&[0.9f32]),
            masks: vec![1, 1, 1, 0],
            first_states: vec![0.5],
            cut_states: vec![0.6],
            last_states: vec![0.7],
            episodes: vec![Episode { score: 4.0, length: 3, info: vec![("won".into(), 1.0)] }],
            ..Trajectory::default()
        }
    }

    #[test]
    fn a_trajectory_survives_the_wire_and_no_cut_one_does() {
        let encoded = encode_trajectory(sample(), WeightsVersion(3));
        assert_eq!(decode_trajectory(encoded.clone(), &shape(), 1).unwrap(), (sample(), WeightsVersion(3)));
        assert!((0..encoded.len()).all(|length| decode_trajectory(encoded.slice(..length), &shape(), 1).is_err()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_altered_trajectory_is_refused_or_fit_to_train_on(changes in prop::collection::vec(any::<(usize, u8)>(), 1..4)) {
            let mut bytes = encode_trajectory(sample(), WeightsVersion(3)).to_vec();
            let length = bytes.len();
            changes.into_iter().for_each(|(at, byte)| bytes[at % length] = byte);
            let _ = Weights::decode(bytes.clone().into());
            if let Ok((t, _)) = decode_trajectory(bytes.into(), &shape(), 1) {
                prop_assert!(t.rewards.len() == 2 && t.rewards.iter().all(|x| x.is_finite()));
                prop_assert!(t.actions.iter().zip(t.masks.chunks(2)).all(|(&action, mask)| mask[action as usize] != 0));
            }
        }
    }
}
