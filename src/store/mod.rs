//! Where is the state? In process, it is a [`Store`]: one limit's members, with their pause and
//! the identity that ties grants to them. A limiter has one inline, and a key table has one for
//! each key that needs more than a word.

#[cfg(feature = "std")]
mod cache;
pub mod generation;
pub mod member;
#[cfg(feature = "std")]
mod migration;
pub mod multi;
mod tuple;

use core::cell::Cell;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use member::{Context, LockMode, Member};

use crate::algorithm::{Origin, QuotaStatus, ReadyTime, Refund, Request, Reservation};
use crate::outcome::{Denied, Grant, RECEIPT_BITS, UNKNOWN_RECEIPT};
use crate::state::Retired;
use crate::sync::{AtomicU64, const_fn};

/// The most policies in a tuple.
pub const MAX_MEMBERS: usize = 4;

/// The result of an operation on a store that a key table may have evicted.
pub type Stored<T> = Result<T, Retired>;

/// Reads the time on the store's timeline.
pub type ReadTime<'a> = &'a dyn Fn() -> u64;

/// A number that no other call returns, and never 0.
pub fn create_state_id() -> u64 {
    // A plain counter that orders nothing, so loom has no part in it.
    #[cfg(target_has_atomic = "64")]
    use core::sync::atomic::AtomicU64;
    static NEXT: AtomicU64 = AtomicU64::new(1);
    // Spread out, so that the numbers after one ID can be its settlement sequence.
    NEXT.fetch_add(1, Relaxed).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// The state of a single policy, or of each member of a tuple.
pub trait Members: Send + Sync + Sized + 'static {
    type Policy: Copy;

    const COUNT: usize;

    /// Whether a member's state depends on the requests that it has refused.
    const RECORDS_REFUSALS: bool;

    /// Each member's receipt takes this many bits of a grant's.
    const RECEIPT_BITS: u32 = RECEIPT_BITS / Self::COUNT as u32;

    fn create_members(policy: &Self::Policy, now: u64, origin: &dyn Fn(usize) -> Origin) -> Self;

    fn get_member(&self, index: usize) -> &dyn Member;

    fn get_policy(&self, time: ReadTime<'_>) -> Stored<Self::Policy>;

    #[cfg(feature = "std")]
    fn set_policy(&self, policy: &Self::Policy, context: Context<'_>) -> Stored<()>;

    /// One attempt at permits that are due at once, for inlining. `Err` leaves the decision to
    /// `try_reserve`, with the reading of the clock if the attempt lost a race. So does a policy
    /// other than the expected one.
    fn try_reserve_once(
        &self,
        permits: u64,
        expected_policy: Option<&Self::Policy>,
        paused_until: u64,
        time: impl Fn() -> u64,
        sequence: &AtomicU64,
    ) -> Result<Result<Reservation, Denied>, Option<u64>>;

    /// A cheap probe, after which a commit as of `now` will usually succeed. False proves nothing.
    fn fits_now(&self, permits: u64, now: u64) -> bool;

    fn try_reserve(
        &self,
        request: Request,
        lost_at: Option<u64>,
        time: &impl Fn() -> u64,
        sequence: &AtomicU64,
    ) -> Stored<Result<Reservation, Denied>>;
}

/// The part of `receipt` that belongs to one member, rounded up to full precision.
fn unpack_receipt<M: Members>(receipt: u32, index: usize) -> u32 {
    let dropped_bits = RECEIPT_BITS - M::RECEIPT_BITS;
    ((receipt >> (M::RECEIPT_BITS * index as u32)) << dropped_bits | ((1 << dropped_bits) - 1))
        & UNKNOWN_RECEIPT
}

#[repr(C)]
pub struct Store<M> {
    pub members: M,
    /// 0 until a limiter that was built at compile time is first used.
    state_id: AtomicU64,
    /// Advanced by each settlement or change of policy that open grants must know of.
    sequence: AtomicU64,
    /// Nothing falls due before this time. It never decreases.
    paused_until: AtomicU64,
    /// Grants with a lower sequence number were made before a reset, and are not refunded.
    pub min_sequence: u64,
}

impl<M> Store<M> {
    const_fn! {
        pub const fn new(members: M, state_id: u64, sequence: u64) -> Self {
            Self {
                members,
                state_id: AtomicU64::new(state_id),
                sequence: AtomicU64::new(sequence),
                paused_until: AtomicU64::new(0),
                min_sequence: 0,
            }
        }
    }
}

impl<M: Members> Store<M> {
    pub fn iter_members(&self) -> impl Iterator<Item = &dyn Member> {
        (0..M::COUNT).map(|index| self.members.get_member(index))
    }

    #[inline(always)]
    pub fn get_state_id(&self) -> u64 {
        // Relaxed: it is set once, and guards no other data.
        match self.state_id.load(Relaxed) {
            0 => self.assign_state_id(),
            state_id => state_id,
        }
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
    pub fn get_pause_end(&self) -> u64 {
        // Relaxed: it guards no other data, and coherence shows a pause to every later call.
        self.paused_until.load(Relaxed)
    }

    /// The fast path of `try_acquire`: load the word, read the clock, compare, swap.
    #[inline(always)]
    pub fn try_acquire_once(
        &self,
        permits: u64,
        expected_policy: Option<&M::Policy>,
        time: impl Fn() -> u64,
    ) -> Result<Result<Grant, Denied>, Option<u64>> {
        let sequence = self.get_sequence();
        let decision = self.members.try_reserve_once(
            permits,
            expected_policy,
            self.get_pause_end(),
            time,
            &self.sequence,
        )?;
        Ok(decision.map(|reservation| self.create_grant(reservation, permits, sequence)))
    }

    /// As [`Members::fits_now`].
    #[cfg(feature = "std")]
    #[inline(always)]
    pub fn fits_now(&self, permits: u64, now: u64) -> bool {
        self.get_pause_end() <= now && self.members.fits_now(permits, now)
    }

    /// `lost_at` is the reading of the clock from an attempt that lost a race.
    #[inline(always)]
    pub fn try_reserve(
        &self,
        request: Request,
        lost_at: Option<u64>,
        time: &impl Fn() -> u64,
    ) -> Stored<Result<Grant, Denied>> {
        let sequence = self.get_sequence();
        let request =
            Request { not_before: request.not_before.max(self.get_pause_end()), ..request };
        let decision = self.members.try_reserve(request, lost_at, time, &self.sequence)?;
        Ok(decision.map(|reservation| self.create_grant(reservation, request.permits, sequence)))
    }

    #[inline(always)]
    fn create_grant(&self, reservation: Reservation, permits: u64, sequence: u64) -> Grant {
        // If a settlement raced the grant, their order is unknown, and so is the receipt.
        let receipt =
            if self.get_sequence() == sequence { reservation.receipt } else { UNKNOWN_RECEIPT };
        let stamp = self.get_state_id().wrapping_add(sequence);
        Grant::new(stamp, reservation.due, reservation.delay, permits, receipt)
    }

    /// The time, and when `permits` could be served after `queued_permits` others.
    #[inline]
    pub fn get_ready_time(
        &self,
        queued_permits: u64,
        permits: u64,
        time: ReadTime<'_>,
    ) -> Stored<(u64, ReadyTime)> {
        let mut ready_time = ReadyTime::new(self.get_pause_end());
        // Without a queue the result does not depend on the time, which is then read last.
        let start = if queued_permits == 0 { 0 } else { time().max(ready_time.ready_at) };
        for member in self.iter_members() {
            ready_time = ready_time.merge_with(member.get_ready_time(
                start,
                queued_permits,
                permits,
                time,
            )?);
        }
        Ok((time(), ready_time))
    }

    #[inline]
    pub fn get_status(&self, time: ReadTime<'_>) -> Stored<QuotaStatus> {
        let mut status = self.members.get_member(0).get_status(time)?;
        for member in self.iter_members().skip(1) {
            let member_status = member.get_status(time)?;
            status = QuotaStatus { now: member_status.now, ..status.merge_with(member_status) };
        }
        Ok(status.apply_pause(self.get_pause_end()))
    }

    /// Records a refusal in each member that could not serve `permits` now.
    #[cfg(feature = "std")]
    pub fn record_refusal(&self, permits: u64, time: ReadTime<'_>) -> Stored<()> {
        for member in self.iter_members() {
            if member.get_ready_time(0, 0, permits, time)?.ready_at > time() {
                member.record_refusal(time);
            }
        }
        Ok(())
    }

    /// The sequence number of `grant`, if this state made it.
    pub fn find_sequence(&self, grant: &Grant) -> Option<u64> {
        let sequence = grant.stamp.wrapping_sub(self.get_state_id());
        (sequence <= self.get_sequence()).then_some(sequence)
    }

    /// Returns whether anything was restored.
    pub fn refund_charge(
        &self,
        grant: &Grant,
        returned_permits: u64,
        mode: LockMode,
        time: ReadTime<'_>,
    ) -> Stored<bool> {
        let Some(sequence) = self
            .find_sequence(grant)
            .filter(|sequence| returned_permits > 0 && *sequence >= self.min_sequence)
        else {
            return Ok(false);
        };
        let context = Context { time, sequence: &self.sequence };
        self.iter_members().enumerate().try_fold(false, |is_restored, (index, member)| {
            let receipt = unpack_receipt::<M>(grant.get_receipt(), index);
            let reservation = Reservation { due: grant.due, delay: grant.delay, receipt };
            let refund = Refund {
                reservation,
                sequence,
                granted_permits: grant.get_permits(),
                returned_permits,
            };
            match member.refund_charge(refund, mode, context) {
                // The caller tries again, which would refund the earlier members twice.
                Err(Retired) if index > 0 => Ok(is_restored),
                result => Ok(is_restored | result?),
            }
        })
    }

    /// Counts `uncharged` down for each member, so that a retry after an eviction charges the rest.
    pub fn add_charge(
        &self,
        uncharged: &[Cell<u64>; MAX_MEMBERS],
        time: ReadTime<'_>,
    ) -> Stored<()> {
        self.iter_members()
            .zip(uncharged)
            .try_for_each(|(member, permits)| member.add_charge(permits, time))
    }

    pub fn pause_until(&self, end: u64, time: ReadTime<'_>) -> Stored<()> {
        // Under the first member's lock, so that an eviction either sees the pause or precedes it.
        self.members
            .get_member(0)
            .run_locked(time, &|| _ = self.paused_until.fetch_max(end, AcqRel))
    }

    #[cfg(feature = "std")]
    pub fn set_policy(&self, policy: &M::Policy, time: ReadTime<'_>) -> Stored<()> {
        self.members.set_policy(policy, Context { time, sequence: &self.sequence })
    }
}
