//! TensorBoard's event file, made from the lines of `metrics.jsonl`.

use std::io::Read;

use prost::Message;
use serde_json::Value;

pub const PREFIX: &str = "events.out.tfevents.";
pub const SUFFIX: &str = ".troupe";

/// Stable-Baselines3's tag for each of our keys that it has one for. The rest go under `troupe/`.
const TAGS: [(&str, &str); 13] = [
    ("return_mean", "rollout/ep_rew_mean"),
    ("length_mean", "rollout/ep_len_mean"),
    ("steps_per_s", "time/fps"),
    ("policy_loss", "train/policy_gradient_loss"),
    ("value_loss", "train/value_loss"),
    ("approx_kl", "train/approx_kl"),
    ("clip_fraction", "train/clip_fraction"),
    ("explained_variance", "train/explained_variance"),
    ("temperature", "train/ent_coef"),
    ("epsilon", "rollout/exploration_rate"),
    ("lr", "train/learning_rate"),
    ("eval_return_mean", "eval/mean_reward"),
    ("eval_return_std", "eval/std_reward"),
];

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, tag = "3")]
    file_version: String,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SessionLog {
    /// 1 is a start.
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

/// A TFRecord: the length and the data, each followed by its masked CRC-32C.
fn record(event: &Event) -> Vec<u8> {
    let masked = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let data = event.encode_to_vec();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &masked(&length), &data, &masked(&data)].concat()
}

/// `origin` is the Unix time at which the run would have begun, had it never stopped.
/// A TensorBoard that has already read events from `first_step` on drops them when it meets this.
pub fn header(origin: f64, first_step: u64) -> Vec<u8> {
    let version = record(&Event { wall_time: origin, file_version: "brain.Event:2".into(), ..Event::default() });
    let start =
        Event { wall_time: origin, step: first_step, session_log: Some(SessionLog { status: 1 }), ..Event::default() };
    // It passes over the first start that it ever meets.
    [version, record(&start), record(&start)].concat()
}

/// The bytes at a file's start that are whole records up to `step`, and the last step among them that has values.
pub fn kept(mut file: impl Read, step: u64) -> (u64, u64) {
    let mut next = || {
        let mut head = [0; 12];
        file.read_exact(&mut head).ok()?;
        let length = u64::from_le_bytes(*head.first_chunk()?);
        let mut rest = Vec::new();
        file.by_ref().take(length.checked_add(4)?).read_to_end(&mut rest).ok()?;
        let event = Event::decode(rest.get(..length as usize)?).ok()?;
        (record(&event)[12..] == rest).then_some((16 + length, event))
    };
    let (mut bytes, mut last) = (0, 0);
    while let Some((length, event)) = next().filter(|(_, event)| event.step <= step) {
        bytes += length;
        last = if event.summary.is_some() { event.step } else { last };
    }
    (bytes, last)
}

pub fn from_line(line: &Value, origin: f64) -> Vec<u8> {
    let mut values = Vec::new();
    let mut add = |tag: String, number: Option<f64>| {
        values.extend(number.map(|number| Scalar { tag, value: Some(number as f32) }))
    };
    for (key, value) in line.as_object().into_iter().flatten().filter(|(key, _)| *key != "step") {
        add(
            TAGS.iter().find(|(ours, _)| ours == key).map_or(format!("troupe/{key}"), |(_, tag)| (*tag).into()),
            value.as_f64(),
        );
        for (inner, value) in value.as_object().into_iter().flatten() {
            add(format!("{key}/{inner}"), value.as_f64());
            for (name, value) in value.as_object().into_iter().flatten() {
                add(format!("{key}/{inner}/{name}"), value.as_f64());
            }
        }
    }
    add("train/entropy_loss".into(), line["entropy"].as_f64().map(|entropy| -entropy));
    add("rollout/success_rate".into(), line["info"]["is_success"].as_f64());
    add("eval/success_rate".into(), line["eval_info"]["is_success"].as_f64());
    let (wall_time, step) = (origin + line["seconds"].as_f64().unwrap_or(0.0), line["step"].as_u64().unwrap_or(0));
    record(&Event { wall_time, step, summary: Some(Summary { values }), ..Event::default() })
}
