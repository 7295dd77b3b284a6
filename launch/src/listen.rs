//! The learner's socket, and the addresses under which others may reach it.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, TcpListener};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrIn6, listen, sockopt};
use troupe_common::error::Refusal;

/// A learner whose supervisor was killed holds the port until its workers have ended.
const LINGERING: Duration = Duration::from_secs(3);

/// Every interface, by IPv6 and IPv4 alike, or by the one of them that this kernel has.
fn bind_everywhere(port: u16) -> std::io::Result<TcpListener> {
    let socket = match socket::socket(AddressFamily::Inet6, SockType::Stream, SockFlag::SOCK_CLOEXEC, None) {
        Err(Errno::EAFNOSUPPORT) => return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)),
        made => made?,
    };
    socket::setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    socket::setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    socket::bind(socket.as_raw_fd(), &SockaddrIn6::from(SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, port, 0, 0)))?;
    listen(&socket, Backlog::MAXCONN)?;
    Ok(socket.into())
}

/// 127.0.0.1, unless this host has only IPv6.
pub fn loopback() -> IpAddr {
    let has = |ip: IpAddr| TcpListener::bind((ip, 0)).is_ok();
    if has(Ipv4Addr::LOCALHOST.into()) || !has(Ipv6Addr::LOCALHOST.into()) {
        Ipv4Addr::LOCALHOST.into()
    } else {
        Ipv6Addr::LOCALHOST.into()
    }
}

/// `option` is the flag that gave the address.
pub fn bind(address: &str, option: &str) -> Result<TcpListener, Refusal> {
    let port = address.strip_prefix("[::]:").and_then(|port| port.parse().ok());
    let began = Instant::now();
    let bound = loop {
        match port.map_or_else(|| TcpListener::bind(address), bind_everywhere) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && began.elapsed() < LINGERING => {
                std::thread::sleep(Duration::from_millis(20))
            }
            bound => break bound,
        }
    };
    let listener = bound.map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::AddrInUse => "stop what has that port, or pick another (0 is any free one)",
            _ => "use an address of this host, and a port of 1024 or more",
        };
        Refusal(format!("cannot listen on {address}: {error}\n  fix: {fix} with {option}"))
    })?;
    // Hundreds of actors connect at once, and wait here while a learner is restarted.
    let _ = listen(&listener, Backlog::MAXCONN);
    Ok(listener)
}

/// For clients on this host.
pub fn nearby(bound: SocketAddr) -> SocketAddr {
    if bound.ip().is_unspecified() { (loopback(), bound.port()).into() } else { bound }
}

/// For clients elsewhere: each interface's own address, since a host's name may resolve to loopback.
pub fn advertised(bound: SocketAddr) -> Vec<SocketAddr> {
    let interfaces = nix::ifaddrs::getifaddrs()
        .into_iter()
        .flatten()
        .filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP));
    let addresses = interfaces.filter_map(|interface| {
        let address = interface.address?;
        let v6 =
            address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| bound.is_ipv6() && !ip.is_unicast_link_local());
        address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())).or(v6.map(IpAddr::from))
    });
    let all: Vec<SocketAddr> = addresses.filter(|ip| !ip.is_loopback()).map(|ip| (ip, bound.port()).into()).collect();
    if bound.ip().is_unspecified() && !all.is_empty() { all } else { vec![nearby(bound)] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_taken_once_its_last_holder_has_gone() {
        let holder = TcpListener::bind((loopback(), 0)).unwrap();
        let address = holder.local_addr().unwrap();
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(100));
            drop(holder);
        });
        assert_eq!(bind(&address.to_string(), "--listen").unwrap().local_addr().unwrap(), address);
    }
}
