//! Reaching a learner, for actors and for `troupe status`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use crate::identity::{Identity, SERVER_NAME};
use crate::v1::learner_client::LearnerClient;

/// `HOST:PORT`, with an IPv6 host in brackets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address(pub String);

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let has_port =
            text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
        let is_valid =
            has_port && !text.contains(['/', '@']) && Endpoint::from_shared(format!("http://{text}")).is_ok();
        is_valid.then(|| Self(text.into())).ok_or("expected HOST:PORT, such as 127.0.0.1:50051")
    }
}

impl Address {
    fn host(&self) -> &str {
        self.0.rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']'])
    }

    pub fn is_loopback(&self) -> bool {
        self.host() == "localhost" || self.host().parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a client shows and whom it trusts. It has no `Debug`, so that it cannot end up in a log.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Credentials {
    pub token: Option<String>,
    /// PEM. With it the connection is TLS, and no other authority is trusted.
    pub authority: Option<String>,
    /// The name that the certificate must have, where that is not the address's host.
    pub server_name: Option<String>,
}

impl Credentials {
    /// For a learner whose certificate comes from the same token.
    pub fn from_token(token: String) -> Result<Self> {
        let authority = Some(Identity::authority_of(&token)?);
        Ok(Self { token: Some(token), authority, server_name: Some(SERVER_NAME.into()) })
    }

    /// The cause and the fix, if the error is that TLS failed.
    pub fn explain_tls(&self, error: &anyhow::Error) -> Option<String> {
        let kind = error.chain().find_map(|cause| cause.downcast_ref::<std::io::Error>())?.kind();
        (kind == std::io::ErrorKind::InvalidData).then(|| match self.server_name {
            Some(_) => format!(
                "the token is wrong, or the learner has a certificate of its own ({})\n  \
                 fix: give the learner's token with --token-file or TROUPE_TOKEN; if the learner has TLS by --tls-cert, add --tls-ca",
                error.root_cause()
            ),
            None => format!(
                "TLS failed: {}\n  fix: give --learner a name that the learner's certificate has, and --tls-ca its authority; \
                 leave that out if the learner has no certificate",
                error.root_cause()
            ),
        })
    }

    pub fn request<T>(&self, message: T) -> Result<tonic::Request<T>> {
        let mut request = tonic::Request::new(message);
        if let Some(token) = &self.token {
            request.metadata_mut().insert("authorization", format!("Bearer {token}").parse()?);
        }
        Ok(request)
    }
}

/// Each call resolves the host's name anew.
pub async fn connect(address: &Address, credentials: &Credentials) -> Result<LearnerClient<Channel>> {
    let scheme = if credentials.authority.is_some() { "https" } else { "http" };
    let mut endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))?
        .connect_timeout(Duration::from_secs(5))
        .max_frame_size(crate::FRAME_BYTES)
        .initial_stream_window_size(crate::WINDOW_BYTES)
        .initial_connection_window_size(crate::WINDOW_BYTES);
    if let Some(authority) = &credentials.authority {
        let name = credentials.server_name.as_deref().unwrap_or(address.host());
        endpoint = endpoint
            .tls_config(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority)).domain_name(name))?;
    }
    Ok(LearnerClient::new(endpoint.connect().await?))
}
