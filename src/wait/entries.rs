//! The waiters of one queue, in order of arrival.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::lateness::MAX_LATENESS;
use super::{QueueStore, SuppliedPolicy};
use crate::outcome::NEVER;
use crate::sync::UnorderedU64;

/// A queue's address, which identifies it while a waiter refers to it.
pub type QueueId = usize;

/// An arrival number. All queues share the order, so the oldest waiter is first in each.
pub fn create_ticket() -> u64 {
    static NEXT: UnorderedU64 = UnorderedU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Clone)]
pub enum WaiterKind {
    Single,
    /// A chunk of bytes, which a leaky bucket's bound on its queue does not refuse. With
    /// `keeps_turn`, the next chunk will have the same ticket.
    Transfer {
        keeps_turn: bool,
    },
    /// One part of a request that needs all of these queues.
    Joint(Arc<[QueueId]>),
}

impl WaiterKind {
    pub fn get_queue_ids(&self) -> &[QueueId] {
        if let Self::Joint(queue_ids) = self { queue_ids } else { &[] }
    }
}

/// What one waiter asks of one limit.
#[derive(Clone)]
pub struct WaitRequest {
    pub ticket: u64,
    pub permits: u64,
    pub arrived_at: u64,
    pub timeout: u64,
    /// The lateness that the waiter's timer declares.
    pub slack: u64,
    /// How long after its wake-up time it may go unpolled before others pass it.
    pub poll_timeout: u64,
    /// Whether its last poll has let overdue waiters run, so that it may now pass them.
    pub has_yielded: bool,
    pub kind: WaiterKind,
}

impl WaitRequest {
    /// The request of a single waiter that arrives now.
    pub fn new(
        store: &dyn QueueStore,
        ticket: u64,
        permits: u64,
        timeout: u64,
        slack: u64,
    ) -> Self {
        let (arrived_at, kind) = (store.read_time(), WaiterKind::Single);
        Self {
            ticket,
            permits,
            arrived_at,
            timeout,
            slack,
            poll_timeout: MAX_LATENESS,
            has_yielded: false,
            kind,
        }
    }
}

pub struct Entry {
    pub request: WaitRequest,
    pub policy: SuppliedPolicy,
    pub waker: Option<Waker>,
    /// When it should next be polled.
    pub wake_at: u64,
    /// Its permits fall due no earlier, because of its other limits.
    pub not_before: u64,
    /// The queue that it waits in meanwhile. It has no reservation here until this is `None`.
    pub awaited_queue: Option<QueueId>,
    /// An earlier time as of which to make its next reservation.
    pub as_of: Option<u64>,
    /// If it was a claim, the ticket of the waiter that would have delayed it.
    pub promoted_for: Option<u64>,
    /// Whether it has lost a grant by moving it to the time of its release.
    pub has_lost_grant: bool,
    /// The permits before it, from an arbitrary origin.
    offset: i128,
}

impl Entry {
    pub fn new(request: WaitRequest, policy: SuppliedPolicy) -> Box<Self> {
        Box::new(Self {
            request,
            policy,
            waker: None,
            wake_at: NEVER,
            not_before: 0,
            awaited_queue: None,
            as_of: None,
            promoted_for: None,
            has_lost_grant: false,
            offset: 0,
        })
    }

    pub fn get_deadline(&self) -> u64 {
        self.request.arrived_at.saturating_add(self.request.timeout).max(self.not_before)
    }

    pub fn is_joint(&self) -> bool {
        matches!(self.request.kind, WaiterKind::Joint(_))
    }

    /// The first time at which it counts as not being polled.
    pub fn get_overdue_time(&self) -> u64 {
        self.wake_at.saturating_add(self.request.poll_timeout).saturating_add(1)
    }
}

pub struct Entries {
    /// The oldest, which nearly every operation reads. If there is none, there is no other.
    first: Option<Box<Entry>>,
    /// Boxed, since the map moves its values at each change.
    others: BTreeMap<u64, Box<Entry>>,
    permits: u128,
    /// The offset of an entry that joins last.
    end_offset: i128,
    /// How many entries need each queue.
    joint_counts: BTreeMap<QueueId, usize>,
}

impl Entries {
    pub const fn new() -> Self {
        Self {
            first: None,
            others: BTreeMap::new(),
            permits: 0,
            end_offset: 0,
            joint_counts: BTreeMap::new(),
        }
    }

    pub fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.others.len()
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub fn get_first(&self) -> Option<&Entry> {
        self.first.as_deref()
    }

    pub fn get_second(&self) -> Option<&Entry> {
        self.others.first_key_value().map(|(_, entry)| &**entry)
    }

    pub fn get_entry(&self, ticket: u64) -> Option<&Entry> {
        self.find_next(ticket).filter(|entry| entry.request.ticket == ticket)
    }

    pub fn get_entry_mut(&mut self, ticket: u64) -> Option<&mut Entry> {
        match self.first.as_deref_mut()? {
            first if first.request.ticket == ticket => Some(first),
            _ => self.others.get_mut(&ticket).map(|entry| &mut **entry),
        }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.first.iter_mut().chain(self.others.values_mut()).map(|entry| &mut **entry)
    }

    pub fn insert_entry(&mut self, mut entry: Box<Entry>) {
        let WaitRequest { ticket, permits, ref kind, .. } = entry.request;
        let next = self.find_next(ticket);
        entry.offset = next.map_or(self.end_offset, |next| next.offset - i128::from(permits));
        if next.is_none() || self.count_permits_ahead(ticket) > 0 {
            self.end_offset += i128::from(permits);
        }
        self.permits += u128::from(permits);
        kind.get_queue_ids().iter().for_each(|id| *self.joint_counts.entry(*id).or_default() += 1);
        debug_assert!(self.get_entry(ticket).is_none());
        let is_oldest = self.get_first().is_none_or(|first| ticket < first.request.ticket);
        if let Some(other) = if is_oldest { self.first.replace(entry) } else { Some(entry) } {
            self.others.insert(other.request.ticket, other);
        }
    }

    pub fn remove_entry(&mut self, ticket: u64) -> Option<Box<Entry>> {
        let entry = match self.get_first()?.request.ticket == ticket {
            true => {
                std::mem::replace(&mut self.first, self.others.pop_first().map(|(_, next)| next))?
            }
            false => self.others.remove(&ticket)?,
        };
        self.permits -= u128::from(entry.request.permits);
        for id in entry.request.kind.get_queue_ids() {
            match self.joint_counts.get_mut(id) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.joint_counts.remove(id),
            }
        }
        Some(entry)
    }

    pub fn is_needed_by_all(&self, queue_id: QueueId) -> bool {
        self.joint_counts.get(&queue_id) == Some(&self.len())
    }

    /// The first entry from `ticket` on. Nearly every caller is the oldest or the newest.
    fn find_next(&self, ticket: u64) -> Option<&Entry> {
        let first = self.get_first()?;
        if ticket <= first.request.ticket {
            return Some(first);
        }
        let (_, entry) = match self.others.last_key_value()? {
            last if ticket >= *last.0 => Some(last).filter(|_| ticket == *last.0)?,
            _ => self.others.range(ticket..).next()?,
        };
        Some(entry)
    }

    /// The permits of the older entries. It is an estimate once one has left or joined out of order,
    /// and 0 only if there is none.
    pub fn count_permits_ahead(&self, ticket: u64) -> u128 {
        let Some(first) = self.get_first().filter(|first| first.request.ticket < ticket) else {
            return 0;
        };
        let Some(next) = self.find_next(ticket) else { return self.permits };
        let by_offset = u128::try_from(next.offset - first.offset).unwrap_or(0);
        by_offset
            .clamp(first.request.permits.into(), self.permits - u128::from(next.request.permits))
    }
}
