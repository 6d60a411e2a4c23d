//! A joint request of which some limiters are keys on Redis. They are asked between the others' probe
//! and their commit.

use std::iter::zip;
use std::task::{Context, Poll};

use super::{Charge, JointRequest, collect_grants, merge_charges, reserve_charges, split_grants};
use crate::SyncRateLimiter;
use crate::algorithm::Request;
use crate::clock::create_thread_waker;
use crate::limiter::erased::get_limit;
use crate::outcome::{Denied, Grant};
use crate::redis::reservation::{CancellableReservation, KeyCalls};
use crate::store::multi::{Participants, Probe, conclude_decided};

#[inline(always)]
pub fn has_remote_key(requests: &[(impl SyncRateLimiter, u64)]) -> bool {
    requests.iter().any(
        #[inline(always)]
        |(limiter, _)| get_limit(limiter).as_remote_key().is_some(),
    )
}

pub async fn try_acquire_mixed(
    requests: &[(impl SyncRateLimiter, u64)],
) -> Result<Vec<Grant>, Denied> {
    let mut charges: Vec<_> = requests.iter().map(Charge::new).collect();
    merge_charges(requests, &mut charges);
    let take_remote_call = |(index, charge): (usize, &mut Charge)| {
        let key = get_limit(&requests[index].0).as_remote_key().filter(|_| charge.permits > 0)?;
        Some((index, key.start_call(std::mem::take(&mut charge.permits))))
    };
    let (indices, calls): (Vec<_>, KeyCalls) =
        charges.iter_mut().enumerate().filter_map(take_remote_call).unzip();
    let mut local =
        JointRequest { requests, charges: &mut charges, max_wait: 0, blocking_index: 0 };
    if let Ok(Probe { wait: wait @ 1.., .. }) = local.probe_request() {
        return Err(Denied { wait });
    }
    let reservation = CancellableReservation::start_reservation(calls, Request::new(0, 0));
    let grants = reservation.wait_for_decision().await.map_err(|(_, denied)| denied)?;
    let refusal = reserve_charges(requests, &mut charges, 0).err().map(|(_, denied)| denied);
    conclude_decided(indices.len(), refusal, |part| {
        get_limit(&requests[indices[part]].0).refund_grant(&grants[part].timed.grant);
    })?;
    zip(indices, grants).for_each(|(index, grant)| charges[index].decision = Ok(grant.timed.grant));
    split_grants(requests, &mut charges);
    Ok(collect_grants(charges))
}

#[cold]
pub fn block_for_mixed(requests: Vec<(impl SyncRateLimiter, u64)>) -> Result<Vec<Grant>, Denied> {
    // The thread may be in a task whose budget is spent.
    let mut decision = std::pin::pin!(tokio::task::unconstrained(try_acquire_mixed(&requests)));
    let waker = create_thread_waker();
    loop {
        match decision.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(decision) => return decision,
            Poll::Pending => std::thread::park(),
        }
    }
}
