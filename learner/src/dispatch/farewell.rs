//! Telling the actors that the run is over.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::Receiver;
use troupe_proto::v1;
use troupe_proto::v1::to_actor::Message;

use super::Event;
use super::roster::{Peer, Roster};

/// For actors to close their environments, and for launched ones to connect at all.
const TO_CLOSE: Duration = Duration::from_secs(6);
const TO_CONNECT: Duration = Duration::from_secs(2);

pub async fn see_off(mut roster: Roster, finish: v1::Finish, mut queue: Receiver<Event>) {
    let began = Instant::now();
    let mut untold: BTreeSet<_> = roster.launched().map(|member| member.rank).collect();
    let tell = |peer: &Peer, untold: &mut BTreeSet<_>| {
        untold.remove(&peer.member.rank);
        peer.send(Message::Finish(finish.clone()));
    };
    roster.peers.values().for_each(|peer| tell(peer, &mut untold));
    loop {
        let patience = match (roster.peers.is_empty(), untold.is_empty()) {
            (false, _) => TO_CLOSE,
            (true, false) => TO_CONNECT,
            (true, true) => Duration::ZERO,
        };
        match tokio::time::timeout_at((began + patience).into(), queue.recv()).await {
            Ok(Some(Event::Joined(id, peer))) => {
                tell(&peer, &mut untold);
                roster.peers.insert(id, peer);
            }
            Ok(Some(Event::Left(id, _))) => drop(roster.peers.remove(&id)),
            Ok(Some(_)) if began.elapsed() < patience => {}
            _ => return,
        }
    }
}
