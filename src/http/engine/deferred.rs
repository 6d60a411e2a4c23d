//! The part of a decision that waits: for Redis, or in the queues of the rules that allow it.

use super::charge::{Charge, ChargesDecision, keep_tightest};
use super::reservation::reserve_locally;
use crate::limiter::erased::get_timed_store;
use crate::wait::joint::{JointLimit, acquire_jointly};

/// Charges all or none, with permits that fall due within `max_wait`.
pub async fn reserve_charges(charges: &mut [Charge<'_>], max_wait: u64) -> ChargesDecision {
    #[cfg(feature = "redis")]
    if charges.first().is_some_and(|charge| charge.rule.state.is_remote()) {
        return reserve_on_redis(charges, max_wait).await;
    }
    reserve_locally(charges, max_wait, true)
}

/// One script call, or one for each slot. Dropping the future leaves no charge.
#[cfg(feature = "redis")]
async fn reserve_on_redis(charges: &mut [Charge<'_>], max_wait: u64) -> ChargesDecision {
    use super::charge::RuleStore;
    use crate::redis::reservation::{CancellableReservation, KeyCalls};

    let (mut calls, mut tightest) = (KeyCalls::new(), None);
    for charge in charges.iter_mut() {
        let RuleStore::Remote(key) = charge.select_store(true) else {
            unreachable!("all rules are on Redis, or none")
        };
        match charge.permits {
            0 => charge.grant = key.create_empty_grant(),
            permits => calls.push(key.into_call(permits)),
        }
    }
    let indices: Vec<_> = (0..charges.len()).filter(|index| charges[*index].permits > 0).collect();
    let reservation = CancellableReservation::start_reservation(
        calls,
        crate::algorithm::Request::new(0, max_wait),
    );
    let grants = reservation
        .wait_for_decision()
        .await
        .map_err(|(index, denied)| (indices[index], denied))?;
    for (index, granted) in indices.into_iter().zip(grants) {
        charges[index].grant = granted.timed.grant;
        keep_tightest(&mut tightest, index, granted.status);
    }
    Ok(tightest)
}

/// Waits for each charge up to its rule's `max_wait`.
pub async fn wait_for_charges(charges: &mut [Charge<'_>]) -> ChargesDecision {
    let (stores, mut tightest) =
        (charges.iter().map(|charge| charge.select_store(true)).collect::<Vec<_>>(), None);
    let limits = charges.iter().zip(&stores).map(|(charge, store)| JointLimit {
        store: get_timed_store(store.as_limiter()),
        permits: charge.permits,
        timeout: charge.rule.source.max_wait,
    });
    let grants = acquire_jointly(&limits.collect::<Vec<_>>()).await?;
    for (index, store) in stores.into_iter().enumerate() {
        keep_tightest(&mut tightest, index, store.as_limit().get_quota());
    }
    charges.iter_mut().zip(grants).for_each(|(charge, grant)| charge.grant = grant);
    Ok(tightest)
}
