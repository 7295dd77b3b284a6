//! The flags for a token and for TLS.

use std::path::PathBuf;

use clap::Args;
use troupe_common::error::Refusal;
use troupe_common::{private, refuse};
use troupe_proto::{Address, Credentials};

use super::read;

#[derive(Args)]
pub struct Token {
    /// A file with the secret that learner and clients share [default: $TROUPE_TOKEN, or on this host the user's own token]
    #[arg(long, value_name = "F")]
    token_file: Option<PathBuf>,
}

impl Token {
    pub fn read(&self) -> Result<Option<String>, Refusal> {
        let (origin, text) = match (&self.token_file, std::env::var_os("TROUPE_TOKEN")) {
            (Some(path), _) => (path.display().to_string(), read(path, "the token file")?),
            (None, Some(value)) if !value.is_empty() => ("TROUPE_TOKEN".into(), value.to_string_lossy().into()),
            _ => return Ok(None),
        };
        let token = text.trim_start_matches('\u{feff}').trim();
        if !(1..=4096).contains(&token.len()) || !token.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
            refuse!(
                "the token in {origin} is not one line of 1 to 4096 printable ASCII characters\n  fix: make one with `openssl rand -hex 32`"
            );
        }
        Ok(Some(token.into()))
    }
}

/// What a learner and its clients on one host share, when they are given none.
pub fn users_token() -> Result<String, Refusal> {
    let fix = format!("give a token with --token-file or TROUPE_TOKEN, or {}", private::FIX);
    private::secret(private::TOKEN).map_err(|error| Refusal(format!("{error}\n  fix: {fix}")))
}

#[derive(Args)]
pub struct Client {
    #[command(flatten)]
    token: Token,
    /// For a learner with --tls-cert: trust only this PEM certificate authority
    #[arg(long, value_name = "F")]
    tls_ca: Option<PathBuf>,
}

impl Client {
    pub fn credentials(&self, learner: &Address) -> Result<Credentials, Refusal> {
        let authority = self.tls_ca.as_deref().map(|path| read(path, "--tls-ca")).transpose()?;
        if authority.as_ref().is_some_and(|text| !text.contains("-----BEGIN CERTIFICATE-----")) {
            refuse!(
                "the file of --tls-ca holds no PEM certificate\n  fix: give the certificate that signed the learner's"
            );
        }
        let token = self.token.read()?.map(Ok).or_else(|| learner.is_loopback().then(users_token)).transpose()?;
        match (token, authority) {
            (Some(token), None) => Credentials::from_token(token).map_err(Refusal::of),
            (token, authority) => Ok(Credentials { token, authority, server_name: None }),
        }
    }
}
