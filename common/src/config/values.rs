//! Values that users write in more than one way: counts, durations, sizes, `none` and `auto`.

use std::fmt;
use std::time::Duration;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use toml::Value;

/// A whole number typed as `1_000_000`, `1e6`, `1000k` or `1M`.
pub fn count(value: &Value) -> Option<i64> {
    let number = match value {
        Value::Integer(number) => return Some(*number),
        Value::Float(number) => *number,
        Value::String(text) => {
            let text = text.trim().replace('_', "").to_lowercase();
            let suffixes = [("k", "e3"), ("m", "e6"), ("g", "e9"), ("b", "e9")];
            let scaled =
                suffixes.iter().find_map(|(suffix, power)| Some(format!("{}{power}", text.strip_suffix(suffix)?)));
            scaled.unwrap_or(text).parse().ok()?
        }
        _ => return None,
    };
    (number.fract() == 0.0 && number.abs() < 9e15).then_some(number as i64)
}

/// Whether it is a number that [`count`] refuses for its size alone.
pub(super) fn is_too_large(value: &Value) -> bool {
    let number = value.as_float().or_else(|| value.as_str()?.trim().replace('_', "").parse().ok());
    number.is_some_and(|number| number >= 9e15)
}

/// How many updates the actors' weights trail the learner's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum Lag {
    Fixed(u64),
    Free,
}

impl TryFrom<Value> for Lag {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        if value.as_str().is_some_and(|text| text.eq_ignore_ascii_case("free")) {
            return Ok(Self::Free);
        }
        count(&value).and_then(|n| n.try_into().ok()).map(Self::Fixed).ok_or("expected 0, 1, 2, … or `free`")
    }
}

impl From<Lag> for Value {
    fn from(lag: Lag) -> Self {
        match lag {
            Lag::Fixed(updates) => Self::Integer(updates as i64),
            Lag::Free => "free".into(),
        }
    }
}

impl fmt::Display for Lag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(updates) => updates.fmt(f),
            Self::Free => f.write_str("free"),
        }
    }
}

/// A duration typed as `90s` or `1h 30m`, or as a number of seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "String")]
pub struct Span(pub Duration);

impl TryFrom<Value> for Span {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);
        let seconds = |seconds: f64| Duration::try_from_secs_f64(seconds).ok();
        let duration = match value {
            Value::Integer(n) => seconds(n as f64),
            Value::Float(n) => seconds(n),
            Value::String(text) => text.parse().map_or_else(|_| humantime::parse_duration(&text).ok(), seconds),
            _ => None,
        };
        duration
            .filter(|duration| (Duration::from_millis(1)..=YEAR).contains(duration))
            .map(Self)
            .ok_or("expected a duration (not steps) between 1 ms and a year, such as `90s`, `10m` or `1h 30m`")
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// A cap on the learner's buffers on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum GpuMemory {
    Bytes(u64),
    Fraction(f64),
}

impl GpuMemory {
    /// The cap on a card of `total` bytes.
    pub fn of(self, total: usize) -> usize {
        match self {
            Self::Bytes(bytes) => bytes as usize,
            Self::Fraction(fraction) => (total as f64 * fraction) as usize,
        }
    }
}

impl TryFrom<Value> for GpuMemory {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let memory = match text.parse::<f64>() {
            Ok(fraction) => (fraction > 0.0 && fraction <= 1.0).then_some(Self::Fraction(fraction)),
            Err(_) => text.parse().ok().map(|bytesize::ByteSize(bytes)| Self::Bytes(bytes)),
        };
        memory.ok_or("expected a size such as `2GB`, or a fraction of the card such as 0.5")
    }
}

impl From<GpuMemory> for Value {
    fn from(memory: GpuMemory) -> Self {
        match memory {
            GpuMemory::Bytes(bytes) if bytes % 1_000_000 == 0 => format!("{}MB", bytes / 1_000_000).into(),
            GpuMemory::Bytes(bytes) => format!("{bytes}B").into(),
            GpuMemory::Fraction(fraction) => fraction.into(),
        }
    }
}

/// TOML has no null, so an absent value is a word. That also lets a user turn off a preset's value.
macro_rules! absent_as {
    ($module:ident, $word:literal) => {
        pub(super) mod $module {
            use super::*;

            pub fn serialize<T: Serialize, S: Serializer>(value: &Option<T>, to: S) -> Result<S::Ok, S::Error> {
                match value {
                    Some(value) => value.serialize(to),
                    None => to.serialize_str($word),
                }
            }

            pub fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
                unless_word(Value::deserialize(from)?, $word).map_err(|error| D::Error::custom(error.message()))
            }
        }
    };
}

absent_as!(optional, "none");
absent_as!(automatic, "auto");

fn unless_word<T: DeserializeOwned>(value: Value, word: &str) -> Result<Option<T>, toml::de::Error> {
    if value.as_str().is_some_and(|text| text.eq_ignore_ascii_case(word)) {
        return Ok(None);
    }
    value.try_into().map(Some)
}
