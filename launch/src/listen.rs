//! The learner's socket, and the addresses under which others may reach it.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{Backlog, listen};
use troupe_common::error::Refusal;

/// `option` is the flag that gave the address.
pub fn bind(address: &str, option: &str) -> Result<TcpListener, Refusal> {
    let listener = TcpListener::bind(address).map_err(|error| {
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
    if bound.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, bound.port()).into() } else { bound }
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
