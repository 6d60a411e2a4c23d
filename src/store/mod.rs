//! Where is the state? In process, it is a [`Store`]: one limit's members, with their pause and
//! the identity that ties grants to them. A limiter has one inline, and a key table has one for
//! each key that needs more than a word.

// Without `std` there are no waiters and no changes of policy, which a part of this serves.
#![cfg_attr(not(feature = "std"), allow(dead_code))]

#[cfg(feature = "std")]
mod cache;
#[cfg_attr(not(feature = "std"), path = "no_feedback.rs")]
mod feedback;
mod generation;
mod layout;
mod member;
#[cfg_attr(not(feature = "std"), path = "no_migration.rs")]
#[cfg_attr(not(feature = "keyed"), allow(dead_code))]
mod migration;
pub mod multi;
#[cfg(feature = "std")]
mod server_limit;
mod settlement;
mod tuple;

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

#[cfg(feature = "std")]
pub use cache::ThreadCache;
pub use generation::{Attempt, Generation, ReadTime, SinglePolicy};
pub use layout::PolicyLayout;
#[cfg(all(feature = "serde", feature = "std"))]
pub use member::snapshot::Restoration;
pub use member::{LockMode, Member, MemberStore};
use migration::Generations;
pub use multi::Probe;
#[cfg(any(feature = "client", feature = "redis"))]
pub use server_limit::MAX_SERVER_DELAY;
pub use settlement::Adjustment;

use crate::algorithm::{Burst, Decision, QuotaStatus, ReadyTime, Request, Reservation};
use crate::outcome::{Grant, NEVER, RECEIPT_BITS};
use crate::state::Retired;
use crate::sync::{AtomicU64, UnorderedU64, const_fn};

/// The most policies in a tuple.
pub const MAX_MEMBERS: usize = 4;

/// A key table puts a key's plan in this many high bits of its state's ID. They do not tell states apart.
pub const STATE_TAG_BITS: u32 = 5;

/// A number that no other call returns, and never 0.
pub fn create_state_id() -> u64 {
    static NEXT: UnorderedU64 = UnorderedU64::new(1);
    // Spread out, so that the numbers after one ID can be its settlement sequence.
    NEXT.fetch_add(1, Relaxed).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// An operation that returns [`Retired`] has found the store evicted from its key table.
#[repr(C)]
pub struct Store<P: PolicyLayout> {
    pub members: P::Members,
    /// 0 until a limiter that was built at compile time is first used.
    state_id: AtomicU64,
    /// See [`settlement`].
    sequence: AtomicU64,
    reset_sequence: AtomicU64,
    /// Nothing falls due before this time. It is 0 again after the first grant past it, unless the store
    /// follows a server.
    paused_until: AtomicU64,
    pub server: feedback::ServerCell,
}

impl<P: PolicyLayout> Store<P> {
    /// Each member's receipt takes this many bits of a grant's.
    const RECEIPT_BITS: u32 = RECEIPT_BITS / P::COUNT as u32;

    /// The `paused_until` of a store that follows a server, and has had no pause.
    const FOLLOWING: u64 = 1;

    const_fn! {
        pub const fn new(members: P::Members, state_id: u64, sequence: u64) -> Self {
            Self {
                members,
                state_id: AtomicU64::new(state_id),
                sequence: AtomicU64::new(sequence),
                reset_sequence: AtomicU64::new(0),
                paused_until: AtomicU64::new(0),
                server: feedback::ServerCell::new(),
            }
        }
    }

    #[inline]
    pub fn iter_members(&self) -> impl Iterator<Item = &dyn Member> {
        (0..P::COUNT).map(|index| P::get_member(&self.members, index))
    }

    #[inline]
    pub fn get_first_member(&self) -> &dyn Member {
        P::get_member(&self.members, 0)
    }

    #[inline(always)]
    pub fn get_state_id(&self) -> u64 {
        // Relaxed: only its tag ever changes, and it guards no other data.
        match self.state_id.load(Relaxed) {
            0 => self.assign_state_id(),
            state_id => state_id,
        }
    }

    /// `state_id` differs from the store's in its tag alone.
    #[cfg(feature = "keyed")]
    pub fn replace_state_id(&self, state_id: u64) {
        self.state_id.store(state_id, Relaxed);
    }

    #[cfg(feature = "keyed")]
    pub fn raise_sequence(&self, sequence: u64) {
        self.sequence.fetch_max(sequence, AcqRel);
    }

    /// As [`MemberStore::take_grown_member`], with everything else that the store has.
    #[cfg(feature = "keyed")]
    pub fn take_grown_store(&self, now: u64) -> Option<Self> {
        let members = P::take_grown_members(&self.members, now)?;
        let store = Self::new(members, self.get_state_id(), self.get_sequence());
        store.void_grants(self.reset_sequence.load(Relaxed));
        store.extend_pause(self.get_pause_end());
        store.share_server(self);
        Some(store)
    }

    #[cold]
    fn assign_state_id(&self) -> u64 {
        let state_id = create_state_id();
        self.state_id.compare_exchange(0, state_id, Relaxed, Relaxed).err().unwrap_or(state_id)
    }

    #[inline(always)]
    pub fn get_sequence(&self) -> u64 {
        // Pairs with `Context::advance_sequence`: the refund that advanced it is visible.
        self.sequence.load(Acquire)
    }

    #[inline(always)]
    fn is_fast_path_open(&self) -> bool {
        // Relaxed: it guards no other data, and coherence shows a pause to every later call.
        self.paused_until.load(Relaxed) == 0
    }

    fn close_fast_path(&self) {
        self.paused_until.fetch_max(Self::FOLLOWING, AcqRel);
    }

    #[inline]
    pub fn get_pause_end(&self) -> u64 {
        // Pairs with `close_fast_path`: the server's cell is visible.
        match self.paused_until.load(Acquire) {
            Self::FOLLOWING if self.server.is_set() => 0,
            pause_end => pause_end,
        }
    }

    /// The fast path: one attempt at permits that are due at once, unless there is a pause.
    #[inline(always)]
    pub fn attempt_request(
        &self,
        permits: u64,
        has_blocks: bool,
        time: impl Fn() -> u64 + Copy,
    ) -> Attempt<Grant> {
        let sequence = self.get_sequence();
        if permits == 0 || !self.is_fast_path_open() {
            return Attempt::NeedsSlowPath;
        }
        let attempt = match P::COUNT {
            1 => P::attempt_request(&self.members, 0, permits, has_blocks, time),
            _ => match tuple::reserve_members(self, Request::new(permits, 0), time) {
                Ok(Ok(reservation)) => Attempt::Granted(reservation),
                Ok(Err(denied)) => Attempt::Refused(denied),
                Err(Retired) => Attempt::Retired,
            },
        };
        if let Attempt::Untimed { start } = attempt {
            // The timed grant before it has assigned the ID.
            let stamp = self.state_id.load(Relaxed).wrapping_add(sequence);
            return Attempt::Granted(Grant::new(
                stamp,
                Reservation::untimed(start).due,
                0,
                permits,
                0,
            ));
        }
        attempt.map_grant(
            #[inline(always)]
            |reservation| self.create_grant(reservation, permits, sequence),
        )
    }

    /// The general path.
    #[inline]
    pub fn try_reserve(
        &self,
        request: Request,
        time: ReadTime,
    ) -> Result<Decision<Grant>, Retired> {
        if request.permits == 0 {
            return Ok(Ok(self.create_empty_grant()));
        }
        let pause_end = self.paused_until.load(Acquire);
        if pause_end != 0 && self.server.is_set() {
            // Both are rebuilt, so that the path below need not share the call's memory.
            let decision =
                self.reserve_under_server(Request { had_conflict: false, ..request }, time)?;
            return Ok(decision.map(|grant| grant.duplicate()));
        }
        let decision = self.reserve_after_pause(request, pause_end, time)?;
        if pause_end != 0
            && decision.as_ref().is_ok_and(|grant| grant.due - grant.delay >= pause_end)
        {
            self.reopen_fast_path(pause_end);
        }
        Ok(decision)
    }

    #[cold]
    fn reopen_fast_path(&self, pause_end: u64) {
        // A failure means that there is a later pause.
        let _ = self.paused_until.compare_exchange(pause_end, 0, AcqRel, Relaxed);
        if self.server.is_set() {
            self.close_fast_path();
        }
    }

    #[inline(always)]
    fn reserve_after_pause(
        &self,
        request: Request,
        pause_end: u64,
        time: ReadTime,
    ) -> Result<Decision<Grant>, Retired> {
        let sequence = self.get_sequence();
        let request = Request { not_before: request.not_before.max(pause_end), ..request };
        let decision = match P::COUNT {
            1 => self.get_first_member().try_reserve(&request, time)?,
            _ => tuple::reserve_members(self, request, time)?,
        };
        Ok(decision.map(|reservation| self.create_grant(reservation, request.permits, sequence)))
    }

    /// `sequence` was loaded before the reservation was made.
    #[inline(always)]
    fn create_grant(&self, reservation: Reservation, permits: u64, sequence: u64) -> Grant {
        let is_ordered = self.get_sequence() == sequence;
        reservation.into_grant(self.get_state_id().wrapping_add(sequence), permits, is_ordered)
    }

    /// As [`MemberStore::fits_now`]. A grant, unlike a refusal, may
    /// rest on a timestamp from before the words were loaded.
    #[inline(always)]
    pub fn fits_now(&self, permits: u64, now: Option<u64>) -> bool {
        self.is_fast_path_open() && P::fits_now(&self.members, permits, now)
    }

    /// When `request` could be served. It charges nothing, but records a refusal. `asks_server` is false
    /// within a decision, which has done so.
    #[inline(always)]
    pub fn probe_request(
        &self,
        request: &Request,
        asks_server: bool,
        time: impl Fn() -> u64,
    ) -> Result<Probe, Retired> {
        let now = request.get_time(&time);
        if request.not_before <= now
            && !request.is_divisible()
            && self.fits_now(request.permits, Some(now))
        {
            return Ok(Probe::ready(now));
        }
        // Both are rebuilt, so that the path above need not share the call's memory.
        let request = Request { had_conflict: false, ..*request };
        let Probe { now, wait, is_admitted } =
            self.compute_wait(request, asks_server, &{ time })?;
        Ok(Probe { now, wait, is_admitted })
    }

    #[inline(never)]
    fn compute_wait(
        &self,
        mut request: Request,
        asks_server: bool,
        time: ReadTime,
    ) -> Result<Probe, Retired> {
        if asks_server {
            request.not_before =
                request.not_before.max(self.server.get_ready_time(request.permits));
        }
        // A divisible request needs its last permit to pass as a single request.
        let queued_permits = if request.is_divisible() { request.permits - 1 } else { 0 };
        let permits = request.permits - queued_permits;
        let (now, ready_time) =
            self.get_policy_ready_time(queued_permits, permits, request.as_of, time)?;
        let ready_time = request.restrict_ready_time(ready_time);
        if ready_time.check_wait(now, request.max_wait).is_err() {
            self.iter_members().for_each(|member| member.record_refusal(now, time));
        }
        let wait = ready_time.check_wait(now, NEVER).unwrap_or_else(|denied| denied.wait);
        Ok(Probe { now, wait, is_admitted: ready_time.admitted_at <= now })
    }

    /// The time, and when `permits` could be served after `queued_permits` others.
    pub fn get_ready_time(
        &self,
        queued_permits: u64,
        permits: u64,
        time: ReadTime,
    ) -> Result<(u64, ReadyTime), Retired> {
        let server_time =
            ReadyTime::new(self.server.get_ready_time(queued_permits.saturating_add(permits)));
        let (now, ready_time) = self.get_policy_ready_time(queued_permits, permits, None, time)?;
        Ok((now, ready_time.merge_with(server_time)))
    }

    fn get_policy_ready_time(
        &self,
        queued_permits: u64,
        permits: u64,
        as_of: Option<u64>,
        time: ReadTime,
    ) -> Result<(u64, ReadyTime), Retired> {
        let get_time = || as_of.unwrap_or_else(time);
        let mut ready_time = ReadyTime::new(self.get_pause_end());
        // Without a queue the result does not depend on the time, which is then read last.
        let start = if queued_permits == 0 { 0 } else { get_time().max(ready_time.ready_at) };
        for member in self.iter_members() {
            let own_time = member.get_ready_time(start, queued_permits, permits, time)?;
            ready_time = ready_time.merge_with(own_time);
        }
        Ok((get_time(), ready_time))
    }

    pub fn get_bursts(&self, time: ReadTime) -> Result<[Option<Burst>; MAX_MEMBERS], Retired> {
        let mut bursts = [None; MAX_MEMBERS];
        for (burst, member) in bursts.iter_mut().zip(self.iter_members()) {
            *burst = Some(member.get_burst(time)?);
        }
        Ok(bursts)
    }

    pub fn collect_statuses(&self, time: ReadTime) -> Result<Vec<QuotaStatus>, Retired> {
        let statuses = self.iter_members().map(|member| member.get_status(time));
        statuses.map(|status| Ok(self.restrict_status(status?))).collect()
    }

    #[inline]
    pub fn get_status(&self, time: ReadTime) -> Result<QuotaStatus, Retired> {
        Ok(self.restrict_status(self.get_policy_status(time)?))
    }

    #[inline]
    fn get_policy_status(&self, time: ReadTime) -> Result<QuotaStatus, Retired> {
        let mut status = self.get_first_member().get_status(time)?;
        for member in self.iter_members().skip(1) {
            let member_status = member.get_status(time)?;
            status = QuotaStatus { now: member_status.now, ..status.merge_with(member_status) };
        }
        Ok(status)
    }

    #[inline]
    fn restrict_status(&self, status: QuotaStatus) -> QuotaStatus {
        match self.is_fast_path_open() {
            true => status,
            false => self.server.restrict_status(status.apply_pause(self.get_pause_end())),
        }
    }
}
