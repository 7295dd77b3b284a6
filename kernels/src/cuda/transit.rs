//! Copies between the host and the card, through pinned memory, so that neither waits for the other.
#![allow(unsafe_code, reason = "FFI")]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use bytes::Bytes;

use super::Cuda;
use super::card::{Card, Stream};
use super::handles::Event;
use super::memory::{DeviceBuffer, Pinned, Span};
use crate::{Buffer, Later, Words, WordsMut};

/// Bytes for the small copies between two waits.
const ARENA: usize = 8 << 20;
const ALIGNMENT: usize = 16;

/// Room for the same bytes on both sides.
struct Container {
    host: Pinned,
    device: DeviceBuffer,
    /// The end of the last work that uses either side.
    busy: Event,
}

pub(crate) struct Transit {
    card: Arc<Card>,
    /// Containers for each way, which are kept because making one stops the card.
    spare: [Mutex<Vec<Container>>; 2],
    sent: AtomicU64,
    /// With the bytes of it that copies on the work's stream may still be reading.
    arena: Mutex<(Pinned, usize)>,
}

#[derive(Clone, Copy)]
enum Way {
    In,
    Out,
}

/// A container that goes back among the spare ones when it is dropped.
struct Borrowed {
    transit: Arc<Transit>,
    way: Way,
    container: Option<Container>,
}

impl Borrowed {
    fn container(&self) -> &Container {
        self.container.as_ref().expect("only `drop` takes it")
    }

    /// The first bytes of each side, and the event.
    ///
    /// # Safety
    /// No copy of the container may be under way.
    unsafe fn sides(&mut self, len: usize) -> (&mut [u8], Span<'_>, &Event) {
        let Container { host, device, busy } = self.container.as_mut().expect("only `drop` takes it");
        // SAFETY: the caller vouches for it.
        (unsafe { host.bytes(0..len) }, Span::of(&self.transit.card, &device.words()).first(len), busy)
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.transit.spare[self.way as usize].lock().expect("no holder panics").extend(self.container.take());
    }
}

/// A parcel on its way to the card.
pub(crate) struct Staged {
    borrowed: Borrowed,
    parts: Vec<Range<usize>>,
    /// Parcels arrive in the order of these.
    number: u64,
}

impl Staged {
    /// A part's address on the card, and its bytes.
    pub(super) fn part(&self, part: usize) -> (u64, usize) {
        (self.borrowed.container().device.start + self.parts[part].start as u64, self.parts[part].len())
    }

    /// Has `unpack` put work on the stream that runs once these have arrived, and before any is used again.
    pub(super) fn around(parcels: &[&Self], unpack: impl FnOnce()) {
        if let Some(newest) = parcels.iter().max_by_key(|parcel| parcel.number) {
            newest.borrowed.container().busy.hold_back(Stream::Work);
        }
        unpack();
        parcels.iter().for_each(|parcel| parcel.borrowed.container().busy.mark(Stream::Work));
    }
}

impl Transit {
    pub(super) fn new(card: &Arc<Card>) -> Result<Self> {
        let arena = Mutex::new((Pinned::new(card, ARENA)?, 0));
        Ok(Self { card: card.clone(), spare: Default::default(), sent: 0.into(), arena })
    }

    /// A container of at least this size that the card has done with.
    fn borrow(self: &Arc<Self>, way: Way, bytes: usize) -> Result<Borrowed> {
        let mut spare = self.spare[way as usize].lock().expect("no holder panics");
        let is_free = |container: &Container| container.busy.has_passed();
        let found = spare.iter().position(|container| container.host.len() >= bytes && is_free(container));
        // One that is too small makes way, so that there are never more than were in use at once.
        let taken = found.or_else(|| spare.iter().position(is_free)).map(|position| spare.remove(position));
        drop(spare);
        let container = match taken.filter(|_| found.is_some()) {
            Some(container) => container,
            None => {
                let roomy = (bytes + bytes / 8).next_multiple_of(ALIGNMENT).max(ALIGNMENT);
                let device = DeviceBuffer::new(&self.card, roomy)?;
                Container { host: Pinned::new(&self.card, roomy)?, device, busy: Event::new(&self.card)? }
            }
        };
        Ok(Borrowed { transit: self.clone(), way, container: Some(container) })
    }

    pub(crate) fn send(self: &Arc<Self>, parts: &[Bytes]) -> Result<Staged> {
        let mut end = 0usize;
        let place = |part: &Bytes| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + part.len();
            start..end
        };
        let places: Vec<Range<usize>> = parts.iter().map(place).collect();
        let mut borrowed = self.borrow(Way::In, end)?;
        // SAFETY: `borrow` gives only containers whose last copy is over.
        let (host, mut device, busy) = unsafe { borrowed.sides(end) };
        places.iter().zip(parts).for_each(|(place, part)| host[place.clone()].copy_from_slice(part));
        // Two threads may send, and numbers must follow the stream's order.
        let _in_turn = self.spare[Way::In as usize].lock().expect("no holder panics");
        self.card.note("an upload", self.card.stream(Stream::Inbound).memcpy_htod(host, &mut device));
        busy.mark(Stream::Inbound);
        Ok(Staged { borrowed, parts: places, number: self.sent.fetch_add(1, Ordering::Relaxed) })
    }

    /// Takes a copy on the card, which later work cannot change, and brings that back beside the work.
    pub(super) fn fetch(self: &Arc<Self>, from: Words<Cuda>) -> Result<Later<Vec<f32>>> {
        let bytes = 4 * from.len();
        let mut borrowed = self.borrow(Way::Out, bytes)?;
        // SAFETY: `borrow` gives only containers whose last copy is over.
        let (host, mut device, busy) = unsafe { borrowed.sides(bytes) };
        let card = &self.card;
        card.note("a copy", card.stream(Stream::Work).memcpy_dtod(&Span::of(card, &from), &mut device));
        busy.mark(Stream::Work);
        busy.hold_back(Stream::Outbound);
        card.note("a download", card.stream(Stream::Outbound).memcpy_dtoh(&device, host));
        busy.mark(Stream::Outbound);
        self.card.check()?;
        Ok(Later::new(move || {
            borrowed.container().busy.wait().context("the GPU failed in a download")?;
            // SAFETY: the copy is over.
            Ok(bytemuck::pod_collect_to_vec(unsafe { borrowed.sides(bytes) }.0))
        }))
    }

    /// Calls `copy` with a free part of the arena, or with none if that many bytes never fit.
    /// It says whether it has waited for the work's stream.
    fn through_arena(&self, bytes: usize, copy: impl FnOnce(Option<&mut [u8]>) -> bool) {
        let (pinned, used) = &mut *self.arena.lock().expect("no holder panics");
        if bytes <= ARENA && *used + bytes > ARENA {
            self.card.finish(Stream::Work);
            *used = 0;
        }
        // SAFETY: no copy has been given anything past `used` since the stream was last waited for.
        let part = (bytes <= ARENA).then(|| unsafe { pinned.bytes(*used..*used + bytes) });
        *used += part.as_ref().map_or(0, |part| part.len().next_multiple_of(ALIGNMENT));
        if copy(part) {
            *used = 0;
        }
    }

    pub(super) fn upload(&self, from: &[u8], to: WordsMut<Cuda>) {
        let (card, mut to) = (&self.card, Span::of(&self.card, &to).first(from.len()));
        self.through_arena(from.len(), |pinned| {
            // Memory that is not pinned is read before the call returns.
            let source = pinned.map_or(from, |pinned| {
                pinned.copy_from_slice(from);
                pinned
            });
            card.note("an upload", card.stream(Stream::Work).memcpy_htod(source, &mut to));
            false
        });
    }

    pub(super) fn download(&self, from: Words<Cuda>, to: &mut [u8]) -> Result<()> {
        let (card, from) = (&self.card, Span::of(&self.card, &from).first(to.len()));
        self.through_arena(to.len(), |mut pinned| {
            let target = pinned.as_deref_mut().unwrap_or(to);
            card.note("a download", card.stream(Stream::Work).memcpy_dtoh(&from, target));
            card.finish(Stream::Work);
            if let Some(pinned) = pinned {
                to.copy_from_slice(pinned);
            }
            true
        });
        card.check()?;
        card.timer.iter().try_for_each(|timer| timer.write())
    }
}
