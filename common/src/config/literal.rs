//! Values as they are typed on a command line: TOML, Python's literals, or else text.
//!
//! TOML has no tuple, `None`, array of NumPy's, or key that is no text. Each is stored as a table
//! with one of the keys below, which the Python host turns back.

use toml::{Table, Value};

use crate::limits;

const TUPLE: &str = "$tuple";
const NONE: &str = "$none";
const ARRAY: &str = "$array";
/// A list of pairs.
pub(super) const DICT: &str = "$dict";
/// The name of a script's object, which is in the config's `code`.
pub(super) const OBJECT: &str = "$object";

/// The value of an environment's argument, or of `wrappers`.
pub fn argument(text: &str) -> Value {
    let python = || {
        let mut rest = text;
        value(&mut rest, 0).filter(|_| rest.trim().is_empty())
    };
    text.trim().parse().ok().or_else(python).unwrap_or_else(|| text.into())
}

/// The value of one of troupe's own keys, whose single values are tidied by their type later.
pub fn setting(text: &str) -> Value {
    match plain(&argument(text)) {
        Some(container @ (Value::Array(_) | Value::Table(_))) => container,
        _ => text.trim().parse().unwrap_or_else(|_| text.into()),
    }
}

/// Whether it was typed as a list, a tuple or a dict, and is none.
pub fn is_misspelt(text: &str) -> bool {
    let text = text.trim();
    let is_placeholder = text.contains("{index") || text.contains("{env:");
    let is_bracketed = ["()", "[]", "{}"].iter().any(|ends| text.starts_with(&ends[..1]) && text.ends_with(&ends[1..]));
    is_bracketed && !is_placeholder && argument(text).as_str() == Some(text)
}

/// The table that a list of pairs stands for, if all its keys are text.
fn as_table(table: &Table) -> Option<Table> {
    let pairs = tag(table).filter(|(key, _)| *key == DICT)?.1.as_array()?;
    pairs.iter().map(|pair| Some((pair.get(0)?.as_str()?.into(), pair.get(1)?.clone()))).collect()
}

fn map_inner(value: &Value, change: fn(&Value) -> Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(change).collect::<Vec<_>>().into(),
        Value::Table(table) => table.iter().map(|(key, own)| (key.clone(), change(own))).collect::<Table>().into(),
        other => other.clone(),
    }
}

/// TOML writes a table's inner tables last. A dict whose order that would change becomes a list of pairs.
pub(super) fn keeping_order(value: &Value) -> Value {
    let value = map_inner(value, keeping_order);
    let place = |own: &Value| match own {
        Value::Table(_) => 2,
        own => u8::from(own.as_array().is_some_and(|items| items.iter().any(Value::is_table))),
    };
    match value {
        Value::Table(table) if !table.values().map(place).is_sorted() => {
            tagged(DICT, table.into_iter().map(|(key, own)| Value::from(vec![key.into(), own])).collect::<Vec<_>>())
        }
        value => value,
    }
}

/// It undoes [`keeping_order`].
pub(super) fn with_tables(value: &Value) -> Value {
    let table = value.as_table().and_then(as_table).map(Value::from);
    map_inner(table.as_ref().unwrap_or(value), with_tables)
}

fn tag(table: &Table) -> Option<(&str, &Value)> {
    let (key, inner) = table.iter().next().filter(|_| table.len() == 1)?;
    [TUPLE, NONE, ARRAY, DICT].contains(&key.as_str()).then_some((key, inner))
}

fn tagged(key: &str, inner: impl Into<Value>) -> Value {
    Table::from_iter([(key.into(), inner.into())]).into()
}

/// JSON as Python reads it, which unlike `serde_json`'s has infinities.
pub fn to_json(value: &Value) -> String {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    match value {
        Value::Float(x) if x.is_infinite() => format!("{}Infinity", if *x < 0.0 { "-" } else { "" }),
        Value::Float(x) if x.is_nan() => "NaN".into(),
        Value::Float(x) => format!("{x:?}"),
        Value::String(text) => quoted(text),
        Value::Datetime(time) => quoted(&time.to_string()),
        Value::Array(items) => format!("[{}]", items.iter().map(to_json).collect::<Vec<_>>().join(",")),
        Value::Table(table) => {
            let entries: Vec<_> =
                table.iter().map(|(key, value)| format!("{}:{}", quoted(key), to_json(value))).collect();
            format!("{{{}}}", entries.join(","))
        }
        Value::Integer(_) | Value::Boolean(_) => value.to_string(),
    }
}

/// Whether it holds anything that only Python has.
pub fn has_python(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_python),
        Value::Table(table) => tag(table).is_some() || table.values().any(has_python),
        _ => false,
    }
}

/// The value for a reader that is not Python: tuples and arrays as lists, and `None` left out.
pub fn plain(value: &Value) -> Option<Value> {
    match value {
        Value::Array(items) => items.iter().map(plain).collect::<Option<_>>().map(Value::Array),
        Value::Table(table) => match tag(table) {
            Some((NONE, _)) => None,
            Some((DICT, _)) if as_table(table).is_some() => plain(&as_table(table)?.into()),
            Some((_, inner)) => plain(inner),
            None => {
                Some(Value::Table(table.iter().filter_map(|(key, own)| Some((key.clone(), plain(own)?))).collect()))
            }
        },
        other => Some(other.clone()),
    }
}

fn take(rest: &mut &str, start: &str) -> bool {
    rest.trim_start().strip_prefix(start).map(|after| *rest = after).is_some()
}

/// Items up to `end`, and whether a comma came between or after them.
fn items<T>(rest: &mut &str, end: &str, mut item: impl FnMut(&mut &str) -> Option<T>) -> Option<(Vec<T>, bool)> {
    let (mut all, mut has_comma) = (Vec::new(), false);
    while !take(rest, end) {
        all.push(item(rest)?);
        if take(rest, ",") {
            has_comma = true;
        } else if !rest.trim_start().starts_with(end) {
            return None;
        }
    }
    Some((all, has_comma))
}

fn word<'a>(rest: &mut &'a str) -> &'a str {
    let text = rest.trim_start();
    let end = text.find(|c: char| !(c.is_alphanumeric() || "+-._".contains(c))).unwrap_or(text.len());
    *rest = &text[end..];
    &text[..end]
}

fn quoted(rest: &mut &str) -> Option<Value> {
    let mut characters = rest.trim_start().chars();
    let (quote, mut text) = (characters.next().filter(|first| "'\"".contains(*first))?, String::new());
    loop {
        match characters.next()? {
            '\\' => match characters.next()? {
                'n' => text.push('\n'),
                't' => text.push('\t'),
                escaped @ ('\\' | '\'' | '"') => text.push(escaped),
                other => text.extend(['\\', other]),
            },
            end if end == quote => break,
            character => text.push(character),
        }
    }
    *rest = characters.as_str();
    Some(text.into())
}

fn scalar(word: &str) -> Option<Value> {
    match word {
        "True" | "False" => Some((word == "True").into()),
        "None" => Some(tagged(NONE, true)),
        "np.inf" | "math.inf" => Some(f64::INFINITY.into()),
        "-np.inf" | "-math.inf" => Some(f64::NEG_INFINITY.into()),
        // With no point, digits that TOML refuses are a name, such as 007.
        _ => word.parse().ok().or_else(|| word.parse::<f64>().ok().filter(|_| word.contains('.')).map(Value::from)),
    }
}

/// A shell strips the quotes of `{"size":3}`, so a key may be a bare word.
fn entry(rest: &mut &str, depth: usize) -> Option<(Value, Value)> {
    let mut after = *rest;
    let key = value(&mut after, depth).inspect(|_| *rest = after);
    let key = key.or_else(|| Some(word(rest)).filter(|word| !word.is_empty()).map(Value::from))?;
    (take(rest, ":") || take(rest, "=")).then(|| Some((key, value(rest, depth)?)))?
}

fn value(rest: &mut &str, depth: usize) -> Option<Value> {
    let inner = |rest: &mut &str| value(rest, depth + 1);
    if depth > limits::NESTING {
        None
    } else if take(rest, "[") {
        Some(items(rest, "]", inner)?.0.into())
    } else if take(rest, "(") {
        let (mut all, has_comma) = items(rest, ")", inner)?;
        if all.len() == 1 && !has_comma { all.pop() } else { Some(tagged(TUPLE, all)) }
    } else if ["np.array(", "numpy.array(", "array("].iter().any(|start| take(rest, start)) {
        inner(rest).filter(|_| take(rest, ")")).map(|list| tagged(ARRAY, list))
    } else if take(rest, "{") {
        let (pairs, _) = items(rest, "}", |rest| entry(rest, depth + 1))?;
        let table = pairs.iter().map(|(key, own)| Some((key.as_str()?.into(), own.clone()))).collect::<Option<Table>>();
        let listed = || tagged(DICT, pairs.iter().map(|(key, own)| vec![key.clone(), own.clone()]).collect::<Vec<_>>());
        Some(table.map_or_else(listed, Value::from))
    } else {
        quoted(rest).or_else(|| scalar(word(rest)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pythons_literals_are_read_and_all_else_stays_text() {
        for (typed, toml) in [
            ("False", "false"),
            (" .5", "0.5"),
            ("-2.", "-2.0"),
            ("None", "{ '$none' = true }"),
            ("(1, 9)", "{ '$tuple' = [1, 9] }"),
            ("(1,)", "{ '$tuple' = [1] }"),
            ("[True, 'it\\'s', -np.inf]", "[true, \"it's\", -inf]"),
            (r#"{"size": 3, 'deep': {"on": true,},}"#, "{ size = 3, deep = { on = true } }"),
            ("{size:3}", "{ size = 3 }"),
            ("{1: 'a'}", "{ '$dict' = [[1, 'a']] }"),
            ("np.array([0, .5])", "{ '$array' = [0, 0.5] }"),
            ("'False'", "'False'"),
        ] {
            assert_eq!(argument(typed), toml.parse().unwrap(), "{typed}");
        }
        let deep = "(".repeat(100_000);
        for text in
            ["007", "1-2", "1.2.3", "1,9", "{index}", "{index+5}", "(a)", "None of it", "[1", "Infinity", "", &deep]
        {
            assert_eq!(argument(text), text.into());
        }
    }

    #[test]
    fn troupes_own_keys_take_a_tuple_as_a_list_and_none_as_a_word() {
        assert_eq!([setting("(64, 64)"), setting("None")], [vec![64, 64].into(), "None".into()]);
    }
}
