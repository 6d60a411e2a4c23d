//! All-or-nothing charging of several limits: probe, choose one due time, commit, roll back.
//!
//! A request that any limit refuses at the probe writes nothing. If a racing caller empties a later
//! limit between the probe and the commit, the earlier ones are rolled back and the request starts
//! again. So it never grants too much, though a third caller can be refused before the rollback.

use crate::algorithm::Decision;
use crate::outcome::{Denied, NEVER};

/// When a request could be served.
#[derive(Clone, Copy)]
pub struct Probe {
    /// The timestamp that `wait` counts from, or `NEVER` if a block has room. A copy of an `Option`
    /// would stall on its narrow stores.
    pub now: u64,
    /// `NEVER` if the request cannot fit.
    pub wait: u64,
    /// Whether every bounded queue has room.
    pub is_admitted: bool,
}

impl Probe {
    #[inline]
    pub const fn ready(now: u64) -> Self {
        Self { now, wait: 0, is_admitted: true }
    }
}

/// Limits that can be probed before they are charged.
pub trait Participants: Commitments {
    /// Probes every limit, and returns the longest wait.
    fn probe_request(&mut self) -> Result<Probe, Self::Error>;
}

/// The limits that one request is charged to.
pub trait Commitments {
    type Error;

    /// Charges one limit with permits that fall due `wait` after the probe.
    fn commit_request(&mut self, index: usize, wait: u64) -> Result<Decision<()>, Self::Error>;

    /// Inline it: a call that takes `self` would keep the whole request in memory.
    fn roll_back_request(&mut self, index: usize);
}

#[inline(always)]
pub fn reserve_all<P: Participants>(
    participants: &mut P,
    count: usize,
    max_wait: u64,
) -> Result<Decision<()>, P::Error> {
    loop {
        let Probe { wait, is_admitted, .. } = participants.probe_request()?;
        if wait == NEVER || wait > max_wait || !is_admitted {
            return Ok(Err(Denied { wait }));
        }
        // Another probe would not show `FOREVER`, and the loop would not end.
        if let decision @ (Ok(()) | Err(Denied::FOREVER)) =
            commit_all(participants, count, wait.min(max_wait))?
        {
            return Ok(decision);
        }
    }
}

/// Charges the limits in order. At the first refusal, it rolls the earlier ones back.
#[inline(always)]
fn commit_all<C: Commitments>(
    commitments: &mut C,
    count: usize,
    wait: u64,
) -> Result<Decision<()>, C::Error> {
    for index in 0..count {
        let result = commitments.commit_request(index, wait);
        if !matches!(result, Ok(Ok(()))) {
            for earlier_index in (0..index).rev() {
                commitments.roll_back_request(earlier_index);
            }
            return result;
        }
    }
    Ok(Ok(()))
}

/// All or nothing for `count` limits that were asked at once, as remote ones are. `refusal` is their longest.
#[cfg(feature = "redis")]
pub fn conclude_decided(
    count: usize,
    refusal: Option<Denied>,
    roll_back: impl FnMut(usize),
) -> Decision<()> {
    /// Each has committed already, and one more index stands for the refusal.
    struct Decided<F>(usize, Option<Denied>, F);

    impl<F: FnMut(usize)> Commitments for Decided<F> {
        type Error = core::convert::Infallible;

        fn commit_request(&mut self, index: usize, _: u64) -> Result<Decision<()>, Self::Error> {
            Ok(self.1.filter(|_| index == self.0).map_or(Ok(()), Err))
        }

        fn roll_back_request(&mut self, index: usize) {
            self.2(index);
        }
    }

    let Ok(decision) = commit_all(&mut Decided(count, refusal, roll_back), count + 1, 0);
    decision
}
