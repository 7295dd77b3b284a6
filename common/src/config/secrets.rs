//! Keeping secrets out of what people share. An argument can name a variable, as `{env:API_KEY}`, in place of its value.

use toml::{Table, Value};

use super::Config;
use crate::error::Refusal;
use crate::refuse;

const REFERENCE: &str = "{env:";
/// Endings of names, with no `_` or `-`, whose values are always secrets.
const SECRETS: [&str; 14] = [
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "licensekey",
    "apitoken",
    "accesstoken",
    "authtoken",
    "secret",
    "password",
    "passwd",
    "passphrase",
    "credentials",
    "authorization",
];
/// With these endings a name is as often a dict's key or a word's token, so the value must look like a secret too.
const DOUBTFUL: [&str; 4] = ["key", "token", "auth", "pwd"];

fn ends_with_any(name: &str, endings: &[&str]) -> bool {
    let letters = name.to_lowercase().replace(['_', '-'], "");
    endings.iter().any(|ending| letters.ends_with(ending))
}

fn is_reference(text: &str) -> bool {
    text.contains(REFERENCE)
}

pub(super) fn is_secret(name: &str, value: &Value) -> bool {
    let Some(text) = value.as_str() else {
        return value.is_integer() && ends_with_any(name, &["password", "passwd", "apikey"]);
    };
    let is_random = |run: &str| run.len() >= 8 && run.contains(char::is_numeric) && run.contains(char::is_alphabetic);
    let is_word = text.chars().all(|c| c.is_ascii_lowercase() || "_.".contains(c));
    let is_opaque = is_reference(text)
        || text.split(|c: char| !c.is_alphanumeric()).any(is_random)
        || name.eq_ignore_ascii_case("token")
        || name.eq_ignore_ascii_case("key") && !is_word;
    let authority = text.split_once("://").and_then(|(_, rest)| rest.split('/').next());
    let has_password = authority.and_then(|own| own.split_once('@')).is_some_and(|(user, _)| user.contains(':'));
    !text.is_empty() && (ends_with_any(name, &SECRETS) || ends_with_any(name, &DOUBTFUL) && is_opaque || has_password)
}

/// A script's object is named as it prints, such as `Options(size=3, api_key='…')`. This cuts that at any secret.
fn cut_at_secret(printed: &str) -> String {
    let holds_secret = |&(at, _): &(usize, &str)| {
        let name = printed[..at].trim_end_matches(['\'', '"']);
        let name = name.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default();
        let value = printed[at + 1..].split([',', ')', '}']).next().unwrap_or_default().trim();
        value.starts_with(['\'', '"']) && is_secret(name, &value.trim_matches(['\'', '"']).into())
    };
    printed
        .match_indices(['=', ':'])
        .find(holds_secret)
        .map_or(printed.into(), |(at, _)| format!("{}…", &printed[..at]))
}

/// With a reference to a variable of its own name in place of each secret.
pub(super) fn hidden(name: &str, value: &Value) -> Value {
    match value {
        Value::String(printed) if name == super::literal::OBJECT => cut_at_secret(printed).into(),
        Value::String(text) if is_reference(text) => value.clone(),
        _ if is_secret(name, value) => {
            format!("{REFERENCE}{}}}", name.to_uppercase().replace(|c: char| !c.is_alphanumeric(), "_")).into()
        }
        // An entry of a dict that is stored as a list of pairs.
        Value::Array(pair) if name == super::literal::DICT && pair.len() == 2 && pair[0].is_str() => {
            vec![pair[0].clone(), hidden(pair[0].as_str().unwrap_or_default(), &pair[1])].into()
        }
        Value::Array(items) => items.iter().map(|item| hidden(name, item)).collect::<Vec<_>>().into(),
        Value::Table(table) => hidden_table(table).into(),
        other => other.clone(),
    }
}

pub fn hidden_table(table: &Table) -> Table {
    table.iter().map(|(name, value)| (name.clone(), hidden(name, value))).collect()
}

fn filled(value: &Value) -> Result<Value, Refusal> {
    match value {
        Value::String(text) => {
            let (mut whole, mut rest) = (String::new(), text.as_str());
            while let Some((before, (variable, after))) =
                rest.split_once(REFERENCE).and_then(|(before, tail)| Some((before, tail.split_once('}')?)))
            {
                let Ok(found) = std::env::var(variable) else {
                    refuse!(
                        "an argument names the variable {variable}, which is not set here\n  fix: export it on each host"
                    )
                };
                (whole, rest) = (whole + before + &found, after);
            }
            Ok((whole + rest).into())
        }
        Value::Array(items) => items.iter().map(filled).collect::<Result<Vec<_>, _>>().map(Value::from),
        Value::Table(table) => filled_table(table).map(Value::from),
        other => Ok(other.clone()),
    }
}

/// With the value of each variable that it names.
pub fn filled_table(table: &Table) -> Result<Table, Refusal> {
    table.iter().map(|(name, value)| Ok((name.clone(), filled(value)?))).collect()
}

impl Config {
    /// The keyword arguments of its environment, its wrappers and its encoder.
    fn arguments(&mut self) -> impl Iterator<Item = &mut Table> {
        let wrappers = self.wrappers.iter_mut().chain(self.eval.wrappers.iter_mut().flatten());
        wrappers.chain(&mut self.eval.env_args).chain([&mut self.env_args, &mut self.network.encoder_args])
    }

    pub fn without_secrets(&self) -> Self {
        let mut config = self.clone();
        config.arguments().for_each(|table| *table = hidden_table(table));
        config
    }

    pub fn has_secrets(&self) -> bool {
        self.without_secrets().to_toml() != self.to_toml()
    }

    pub fn names_variables(&self) -> bool {
        self.clone().arguments().any(|table| is_reference(&table.to_string()))
    }

    /// With the variables' values in the arguments of its environment and wrappers.
    pub fn with_variables(&self) -> Result<Self, Refusal> {
        let wrappers = self.wrappers.iter().map(filled_table).collect::<Result<_, _>>()?;
        Ok(Self { env_args: filled_table(&self.env_args)?, wrappers, ..self.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_hidden_at_any_depth_and_ordinary_keys_are_not() {
        let table = |text: &str| text.parse::<Table>().unwrap();
        let ordinary = table("obs_key = 'achieved_goal'\nkey = 'image'\npad_token = '[PAD]'\nnum_keys = 3\nsecret = 7");
        assert_eq!(hidden_table(&ordinary), ordinary);
        let typed = "api_key = 'a'\ndb = 'pg://me:pw@host/x'\nserver = { hfToken = 'hf_Ab12Cd34' }\n\
                     o = { '$object' = \"O(size=3, password='x', z=1)\" }\nd = { '$dict' = [['password', 1234]] }";
        let expected = "api_key = '{env:API_KEY}'\ndb = '{env:DB}'\nserver = { hfToken = '{env:HFTOKEN}' }\n\
                        o = { '$object' = 'O(size=3, password…' }\nd = { '$dict' = [['password', '{env:PASSWORD}']] }";
        assert_eq!(hidden_table(&table(typed)), table(expected));
    }
}
