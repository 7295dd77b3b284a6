//! TLS and plain text on one port. A connection's first byte says which it is.
//!
//! Plain text is for probes of health, and for clients on the same host.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;
use troupe_proto::Identity;

use super::gate::Arrivals;
use crate::Security;

/// The type of a TLS record that holds a handshake.
const HANDSHAKE: u8 = 22;

fn acceptor(identity: &Identity) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_slice_iter(identity.certificate.as_bytes()).collect::<Result<_, _>>()?;
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes())?;
    #[allow(deprecated, reason = "the clients, through tonic, use ring too")]
    let provider = tokio_rustls::rustls::crypto::ring::default_provider();
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config).into())
}

/// Fails if they are not a certificate and its key.
pub fn check_identity(identity: &Identity) -> Result<()> {
    acceptor(identity).map(drop)
}

/// Where a request came from.
#[derive(Clone, Copy)]
pub struct Client {
    pub address: SocketAddr,
    pub is_encrypted: bool,
}

trait Stream: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Stream for T {}

pub struct Accepted {
    stream: Pin<Box<dyn Stream>>,
    client: Client,
}

/// The gate's deadline for strangers holds through a handshake.
pub fn accept(mut arrivals: Arrivals, security: &Security) -> ReceiverStream<io::Result<Accepted>> {
    let (accepted, queue) = mpsc::channel(1);
    let Security { token, identity, .. } = security.clone();
    let insists = identity.is_some();
    // Most runs have no client that needs it, and deriving it takes a while.
    let tls = Arc::new(LazyLock::new(move || acceptor(&identity.or_else(|| Identity::from_token(&token?).ok())?).ok()));
    tokio::spawn(async move {
        while let Some(Ok(mut connection)) = arrivals.next().await {
            let (accepted, tls) = (accepted.clone(), tls.clone());
            tokio::spawn(async move {
                let client =
                    Client { address: connection.address, is_encrypted: connection.peek().await.ok()? == HANDSHAKE };
                let stream: Pin<Box<dyn Stream>> = match client.is_encrypted || insists {
                    true => Box::pin((**tls).as_ref()?.accept(connection).await.ok()?),
                    false => Box::pin(connection),
                };
                accepted.send(Ok(Accepted { stream, client })).await.ok()
            });
        }
    });
    ReceiverStream::new(queue)
}

impl Connected for Accepted {
    type ConnectInfo = Client;

    fn connect_info(&self) -> Client {
        self.client
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_read(context, buffer)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(context)
    }
}
