//! TLS with no set-up. A learner and its clients share a token, and each derives the same authority from that.
//!
//! So only one who has the token can pose as the learner, and the token itself never travels in the clear.

use std::num::NonZeroU32;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use ring::pbkdf2;
use serde::{Deserialize, Serialize};

/// The name in a certificate that comes from a token.
pub(crate) const SERVER_NAME: &str = "troupe";
/// Anyone who connects sees a certificate that a guess at the token can be tested on. This makes each guess slow.
const ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
/// PKCS #8's header for an Ed25519 key, whose 32 bytes follow (RFC 8410).
const KEY_HEADER: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// A certificate chain and its key, as PEM. It has no `Debug`, so that it cannot end up in a log.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

fn authority(token: &str) -> Result<(CertificateParams, KeyPair)> {
    let mut seed = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, b"troupe authority", token.as_bytes(), &mut seed);
    let key = KeyPair::from_pkcs8_der_and_sign_algo(&[&KEY_HEADER[..], &seed].concat().into(), &rcgen::PKCS_ED25519)?;
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "troupe token");
    Ok((params, key))
}

impl Identity {
    /// A learner's, with a new key.
    pub fn from_token(token: &str) -> Result<Self> {
        let ((params, signer), key) = (authority(token)?, KeyPair::generate()?);
        let certificate =
            CertificateParams::new([SERVER_NAME.into()])?.signed_by(&key, &Issuer::new(params, signer))?;
        Ok(Self { certificate: certificate.pem(), key: key.serialize_pem() })
    }

    /// What a client trusts, as PEM.
    pub fn authority_of(token: &str) -> Result<String> {
        let (params, key) = authority(token)?;
        Ok(params.self_signed(&key)?.pem())
    }
}
