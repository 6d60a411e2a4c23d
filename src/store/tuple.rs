//! Two to four policies as one: members that share a clock and are charged by [`reserve_all`].

use super::member::{Context, LockMode, Member, MemberStore, Parameters};
use super::multi::{Participants, Probe, reserve_all};
use super::{MAX_MEMBERS, Members, ReadTime, Stored, unpack_receipt};
use crate::algorithm::{Decision, Origin, ReadyTime, Refund, Request, Reservation};
use crate::outcome::{Denied, RECEIPT_BITS, UNKNOWN_RECEIPT};
use crate::state::Retired;
use crate::sync::AtomicU64;

/// The members' charges for one request. With `IS_IMMEDIATE`, a cheap probe has found that they
/// fit at `now`, and a commit that fails ends the request with an error.
struct TupleRequest<'a, M, T, const IS_IMMEDIATE: bool> {
    members: &'a M,
    request: Request,
    time: &'a T,
    sequence: &'a AtomicU64,
    first_sequence: u64,
    now: u64,
    ready_times: [ReadyTime; MAX_MEMBERS],
    reservation: Reservation,
}

impl<'a, M: Members, T: Fn() -> u64, const IS_IMMEDIATE: bool>
    TupleRequest<'a, M, T, IS_IMMEDIATE>
{
    #[inline(always)]
    fn new(
        members: &'a M,
        request: Request,
        time: &'a T,
        sequence: &'a AtomicU64,
        now: u64,
    ) -> Self {
        let reservation = Reservation { due: 0, delay: 0, receipt: 0 };
        let ready_times = [ReadyTime::default(); MAX_MEMBERS];
        Self { members, request, time, sequence, first_sequence: 0, now, ready_times, reservation }
    }

    #[inline(always)]
    fn get_context(&self) -> Context<'_> {
        Context { time: self.time, sequence: self.sequence }
    }
}

impl<M: Members, T: Fn() -> u64, const IS_IMMEDIATE: bool> Participants
    for TupleRequest<'_, M, T, IS_IMMEDIATE>
{
    type Error = Retired;

    #[inline(always)]
    fn get_count(&self) -> usize {
        M::COUNT
    }

    /// Loads every word before the one reading of the clock.
    #[inline(always)]
    fn start_round(&mut self) -> Stored<()> {
        self.first_sequence = self.get_context().get_sequence();
        self.reservation.receipt = 0;
        if IS_IMMEDIATE {
            return Ok(());
        }
        // A divisible request needs its last permit to pass as a single request.
        let Request { permits, is_divisible, not_before, .. } = self.request;
        let (queued_permits, permits) = if is_divisible { (permits - 1, 1) } else { (0, permits) };
        for index in 0..M::COUNT {
            let start = if is_divisible { self.request.as_of.unwrap_or_else(self.time) } else { 0 };
            let member = self.members.get_member(index);
            let ready_time = member.get_ready_time(start, queued_permits, permits, self.time)?;
            self.ready_times[index] = ready_time.merge_with(ReadyTime::new(not_before));
        }
        self.now = self.request.as_of.unwrap_or_else(self.time);
        Ok(())
    }

    #[inline(always)]
    fn probe_request(&mut self, index: usize) -> Probe {
        if IS_IMMEDIATE { Probe::READY } else { Probe::new(self.ready_times[index], self.now) }
    }

    #[inline(always)]
    fn commit_request(&mut self, index: usize, wait: u64) -> Stored<Result<(), Denied>> {
        let (member, due) = (self.members.get_member(index), self.now + wait);
        let decision = if IS_IMMEDIATE {
            member
                .try_reserve_at(self.request.permits, due, self.sequence)
                .filter(Result::is_ok)
                .ok_or(Retired)?
        } else {
            let request =
                Request { max_wait: wait, not_before: due, as_of: Some(self.now), ..self.request };
            member.reserve_permits(request, self.time)?
        };
        Ok(decision.map(|Reservation { receipt, .. }| {
            let receipt =
                receipt >> (RECEIPT_BITS - M::RECEIPT_BITS) << (M::RECEIPT_BITS * index as u32);
            self.reservation =
                Reservation { due, delay: wait, receipt: self.reservation.receipt | receipt };
        }))
    }

    #[inline(always)]
    fn roll_back_request(&mut self, index: usize) {
        let (context, permits) = (self.get_context(), self.request.permits);
        let is_ordered = context.get_sequence() == self.first_sequence;
        let receipt = if is_ordered {
            unpack_receipt::<M>(self.reservation.receipt, index)
        } else {
            UNKNOWN_RECEIPT
        };
        let reservation = Reservation { receipt, ..self.reservation };
        let refund = Refund {
            reservation,
            sequence: self.first_sequence,
            granted_permits: permits,
            returned_permits: permits,
        };
        let _evicted =
            self.members.get_member(index).refund_charge(refund, LockMode::Bounded, context);
    }
}

/// One attempt at permits that are due at once. A grant, unlike a refusal, may use a reading of
/// the clock from before the words were loaded.
#[inline(always)]
fn reserve_members_once<M: Members>(
    members: &M,
    permits: u64,
    paused_until: u64,
    time: &impl Fn() -> u64,
    sequence: &AtomicU64,
) -> Option<Reservation> {
    let now = Some(time()).filter(|now| paused_until <= *now)?;
    let request = Request::new(permits, 0);
    let mut tuple = TupleRequest::<_, _, true>::new(members, request, time, sequence, now);
    (members.fits_now(permits, now) && reserve_all(&mut tuple, 0).is_ok())
        .then_some(tuple.reservation)
}

#[inline(always)]
fn reserve_members<M: Members>(
    members: &M,
    request: Request,
    time: &impl Fn() -> u64,
    sequence: &AtomicU64,
) -> Stored<Decision> {
    let mut tuple = TupleRequest::<_, _, false>::new(members, request, time, sequence, 0);
    let Err((_, denied)) = reserve_all(&mut tuple, request.max_wait)? else {
        return Ok(Ok(tuple.reservation));
    };
    for index in (0..M::COUNT).filter(|index| tuple.ready_times[*index].ready_at > tuple.now) {
        members.get_member(index).record_refusal(time);
    }
    Ok(Err(denied))
}

macro_rules! implement_members {
    ($($P:ident $index:tt),+) => {
        impl<$($P: Parameters),+> Members for ($(MemberStore<$P>,)+) {
            type Policy = ($($P,)+);

            const COUNT: usize = [$($index),+].len();
            const RECORDS_REFUSALS: bool = $(MemberStore::<$P>::RECORDS_REFUSALS)||+;

            fn create_members(policy: &Self::Policy, now: u64, origin: &dyn Fn(usize) -> Origin) -> Self {
                ($(MemberStore::create_members(&policy.$index, now, &|_| origin($index)),)+)
            }

            #[inline(always)]
            fn get_member(&self, index: usize) -> &dyn Member {
                match index {
                    $($index => &self.$index,)+
                    _ => unreachable!("the index is below `COUNT`"),
                }
            }

            fn get_policy(&self, time: ReadTime<'_>) -> Stored<Self::Policy> {
                Ok(($(self.$index.get_policy(time)?,)+))
            }

            #[cfg(feature = "std")]
            fn set_policy(&self, policy: &Self::Policy, context: Context<'_>) -> Stored<()> {
                $(self.$index.set_policy(&policy.$index, context)?;)+
                Ok(())
            }

            #[inline(always)]
            fn try_reserve_once(&self, permits: u64, expected_policy: Option<&Self::Policy>, paused_until: u64, time: impl Fn() -> u64, sequence: &AtomicU64) -> Result<Decision, Option<u64>> {
                // A key with a policy of its own takes the general path.
                let attempt = expected_policy.is_none().then(|| reserve_members_once(self, permits, paused_until, &time, sequence));
                attempt.flatten().map(Ok).ok_or(None)
            }

            #[inline(always)]
            fn fits_now(&self, permits: u64, now: u64) -> bool {
                $(self.$index.fits_now(permits, now))&&+
            }

            #[inline(always)]
            fn try_reserve(&self, request: Request, _: Option<u64>, time: &impl Fn() -> u64, sequence: &AtomicU64) -> Stored<Decision> {
                reserve_members(self, request, time, sequence)
            }
        }
    };
}

implement_members!(A 0, B 1);
implement_members!(A 0, B 1, C 2);
implement_members!(A 0, B 1, C 2, D 3);
