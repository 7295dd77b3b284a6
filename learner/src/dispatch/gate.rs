//! Accepting connections so that strangers cannot use up the learner's descriptors.
//!
//! A connection is a stranger's until an actor has greeted the learner over it. Strangers have a deadline, and
//! a fixed number of places. When those are full, the one that has been there longest makes way.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use troupe_common::limits;

const DEADLINE: Duration = Duration::from_secs(20);
/// Time enough for a real actor to greet, so that a flood cannot push it out first.
const LEAST_STAY: Duration = Duration::from_millis(250);
const TICK: Duration = Duration::from_millis(50);
pub const METRICS_PLACES: usize = 32;
/// For checkpoints, metrics, CUDA and the like.
const RESERVED: usize = 64;

/// How many strangers and how many actors the gRPC port has descriptors for.
pub fn places() -> (usize, usize) {
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft.min(1 << 20) as usize);
    let strangers = (descriptors / 8).clamp(1, limits::ACTORS);
    (strangers, descriptors.saturating_sub(strangers + METRICS_PLACES + RESERVED).clamp(1, limits::ACTORS))
}

struct Stranger {
    address: SocketAddr,
    since: Instant,
    /// Sending closes the connection. Dropping it lets the connection stay.
    dismiss: oneshot::Sender<()>,
}

/// The strangers at one port, oldest first.
#[derive(Clone, Default)]
pub struct Gate(Arc<Mutex<VecDeque<Stranger>>>);

impl Gate {
    /// Accepts connections from now on, and gives them out.
    pub fn open(listener: TcpListener, places: usize) -> (Self, Arrivals) {
        let (gate, (arrived, arrivals)) = (Self::default(), mpsc::channel(1));
        let keeper = gate.clone();
        tokio::spawn(async move {
            while !arrived.is_closed() {
                let has_room = keeper.make_room(places);
                let (stream, address) = tokio::select! {
                    Ok(accepted) = listener.accept(), if has_room => accepted,
                    () = tokio::time::sleep(TICK) => continue,
                };
                let (dismiss, dismissed) = oneshot::channel();
                let _ = stream.set_nodelay(true);
                keeper.0.lock().expect("no holder panics").push_back(Stranger {
                    address,
                    since: Instant::now(),
                    dismiss,
                });
                let _ =
                    arrived.send(Connection { stream, address, dismissed: Some(dismissed), is_dismissed: false }).await;
            }
        });
        (gate, Arrivals(arrivals))
    }

    /// Dismisses those whose time is up, and says whether a place is free.
    fn make_room(&self, places: usize) -> bool {
        let mut strangers = self.0.lock().expect("no holder panics");
        strangers.retain(|stranger| !stranger.dismiss.is_closed());
        while let Some(oldest) = strangers.front()
            && oldest.since.elapsed() > if strangers.len() < places { DEADLINE } else { LEAST_STAY }
        {
            strangers.pop_front().map(|oldest| oldest.dismiss.send(()));
        }
        strangers.len() < places
    }

    /// The connection from this address is an actor's.
    pub fn admit(&self, address: Option<SocketAddr>) {
        self.0.lock().expect("no holder panics").retain(|stranger| Some(stranger.address) != address);
    }
}

pub struct Arrivals(mpsc::Receiver<Connection>);

impl tokio_stream::Stream for Arrivals {
    type Item = io::Result<Connection>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_recv(context).map(|connection| connection.map(Ok))
    }
}

impl axum::serve::Listener for Arrivals {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        let connection = self.0.recv().await.expect("a gate accepts for as long as anyone listens");
        let address = connection.address;
        (connection, address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A stream whose reads and writes fail once it is dismissed, so that its server drops it.
pub struct Connection {
    stream: TcpStream,
    pub address: SocketAddr,
    dismissed: Option<oneshot::Receiver<()>>,
    is_dismissed: bool,
}

impl Connection {
    /// The first byte, which stays to be read.
    pub async fn peek(&mut self) -> io::Result<u8> {
        let mut first = [0];
        std::future::poll_fn(|context| self.stream(context)?.poll_peek(context, &mut ReadBuf::new(&mut first))).await?;
        Ok(first[0])
    }

    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        if let Some(Poll::Ready(sent)) = self.dismissed.as_mut().map(|dismissed| Pin::new(dismissed).poll(context)) {
            (self.dismissed, self.is_dismissed) = (None, sent.is_ok());
        }
        if self.is_dismissed { Err(io::ErrorKind::TimedOut.into()) } else { Ok(Pin::new(&mut self.stream)) }
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
