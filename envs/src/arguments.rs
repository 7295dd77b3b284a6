//! An instance's own arguments: `env_args` with `{index}` filled in.

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use toml::{Table, Value};
use troupe_common::config::literal;

/// Which of a run's environments is being made.
pub struct Instance {
    index: usize,
    arguments: Table,
}

impl Instance {
    pub(crate) fn new(index: usize, arguments: &Table) -> Self {
        Self { index, arguments: fill_table(arguments, index) }
    }

    /// Its position among all the run's environments.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The value of `--env-arg KEY=…`, if it was given and is not `None`.
    pub fn argument<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.arguments.get(key).and_then(literal::plain);
        value.map(Value::try_into).transpose().with_context(|| format!("`env_args.{key}` has the wrong type"))
    }
}

pub(crate) fn fill_table(table: &Table, index: usize) -> Table {
    table.iter().map(|(key, value)| (key.clone(), fill(value, index))).collect()
}

/// The number that `index` or `index+5000` stands for.
fn number(inside: &str, index: usize) -> Option<i64> {
    let inside = inside.replace(' ', "");
    match inside.strip_prefix("index")? {
        "" => Some(index as i64),
        offset if offset.starts_with(['+', '-']) => offset.parse::<i64>().ok()?.checked_add(index as i64),
        _ => None,
    }
}

/// A text that is only a placeholder becomes a number. Other braces are left as they are.
fn fill(value: &Value, index: usize) -> Value {
    match value {
        Value::String(text) => {
            let mut pieces = text.split('{');
            let mut filled = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                match piece.split_once('}').and_then(|(inside, rest)| Some((number(inside, index)?, rest))) {
                    Some((number, "")) if piece.len() + 1 == text.len() => return number.into(),
                    Some((number, rest)) => filled += &format!("{number}{rest}"),
                    None => filled += &format!("{{{piece}"),
                }
            }
            filled.into()
        }
        Value::Array(items) => items.iter().map(|item| fill(item, index)).collect::<Vec<_>>().into(),
        Value::Table(table) => fill_table(table, index).into(),
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_become_numbers_at_any_depth_and_other_braces_stay() {
        let typed = "port = '{index+5000}'\nlog = 'a{index}/{other}{'\nnested = { ids = ['{index}', -inf, 1.0] }";
        assert_eq!(
            literal::to_json(&fill_table(&typed.parse().unwrap(), 3).into()),
            r#"{"port":5003,"log":"a3/{other}{","nested":{"ids":[3,-Infinity,1.0]}}"#
        );
    }
}
