//! Builds a retired pool's successor: under another rate, with more slots, without a grant,
//! or from another algorithm's balance.

use alloc::vec::Vec;
use core::ops::RangeInclusive;

use super::{Batch, MAX_COUNT, Ring, SlidingLog, Snapshot};
use crate::algorithm::{Balance, Edit, rescale_amount};
use crate::outcome::NEVER;

/// The permits that a larger window lacks after a conversion expire in this many batches.
const CONVERSION_BATCH_COUNT: u64 = 64;

impl Snapshot<'_> {
    /// The batches that expire after `time`, oldest first.
    fn collect_batches(&self, time: u64) -> Vec<Batch> {
        let (mut batches, mut bound) = (Vec::new(), self.ring.get_capacity());
        while bound > 0
            && let expires_at = self.get_expiry(bound - 1)
            && expires_at > time
        {
            let start = self.count_expired(expires_at - 1, bound - 1);
            batches.push(Batch { permits: bound - start, expires_at });
            bound = start;
        }
        batches.reverse();
        batches
    }
}

/// Removes up to `permits` with an expiry in `expiries`, oldest first, and returns how many.
fn remove_permits(batches: &mut Vec<Batch>, expiries: RangeInclusive<u64>, permits: u64) -> u64 {
    let mut remaining_permits = permits;
    for batch in batches.iter_mut().filter(|batch| expiries.contains(&batch.expires_at)) {
        let removed_permits = remaining_permits.min(batch.permits);
        batch.permits -= removed_permits;
        remaining_permits -= removed_permits;
    }
    batches.retain(|batch| batch.permits > 0);
    permits - remaining_permits
}

fn insert_batch(batches: &mut Vec<Batch>, batch: Batch) {
    let index = batches.partition_point(|other| other.expires_at < batch.expires_at);
    batches.splice(index..index, (batch.permits > 0).then_some(batch));
}

impl SlidingLog {
    /// The used permits count as granted last. Any others that the balance lacks expire at the
    /// window's rate, as a bucket would earn them.
    pub(super) fn convert_balance(&self, balance: Balance, now: u64, is_key: bool) -> (u64, Ring) {
        let (count, period) = (self.rate.count, self.rate.period);
        let kept_permits = balance.permits.min(count);
        let used_permits = balance.used_permits.min(count - kept_permits);
        let unearned_permits = count - kept_permits - used_permits;
        let create_batch =
            |permits, delay| Batch { permits, expires_at: balance.at.saturating_add(delay) };
        let mut batches = Vec::from([create_batch(kept_permits, 0)]);
        batches.extend((0..CONVERSION_BATCH_COUNT).map(|index| {
            let [start, end] =
                [index, index + 1].map(|index| unearned_permits * index / CONVERSION_BATCH_COUNT);
            create_batch(end - start, rescale_amount(end, count, period).max(1))
        }));
        batches.push(create_batch(used_permits, period));
        batches.retain(|batch| batch.permits > 0 && batch.expires_at > now);
        let live_permits = batches.iter().map(|batch| batch.permits).sum();
        let capacity = if is_key { self.get_key_capacity(live_permits) } else { count };
        let (word, ring) = Ring::new(self.rate, capacity, &batches, is_key);
        (word, Ring { min_due: now, ..ring })
    }

    pub(super) fn migrate_ring(
        &self,
        ring: &Ring,
        word: u64,
        now: u64,
        next: &Self,
        edit: Edit,
    ) -> (u64, Ring) {
        let (snapshot, period) = (ring.load_snapshot(word), self.rate.period);
        let retention = ring.retention.max(next.rate.period);
        let mut batches =
            snapshot.collect_batches(now.saturating_add(period).saturating_sub(retention));
        let count_permits =
            |batches: &[Batch]| batches.iter().map(|batch| batch.permits).sum::<u64>();
        let dropped_count = ring.get_capacity() - count_permits(&batches);
        let last_dropped_expiry =
            dropped_count.checked_sub(1).map_or(0, |rank| snapshot.get_expiry(rank));
        let was_full = dropped_count == 0;
        let oldest_expiry = batches.first().map_or(0, |batch| batch.expires_at);
        let mut overwritten_until = ring.overwritten_until.max(match was_full {
            false => 0,
            true if ring.get_capacity() < self.rate.count => oldest_expiry.min(now),
            true => oldest_expiry.min(snapshot.batch.expires_at.saturating_sub(period)),
        });

        if let Edit::RemovePermits { due, permits } = edit {
            let expires_at = (due + period).next_multiple_of(ring.tick);
            // Of a grant that may be overwritten, only permits with its very expiry are its own.
            let (last_expiry, slots_free_at) = match expires_at <= overwritten_until {
                true => (expires_at, expires_at - period),
                false => (NEVER, due),
            };
            let permits = remove_permits(&mut batches, expires_at..=last_expiry, permits);
            // Until a reservation is due, its slots stand for the permits that it overwrote.
            let expires_at = slots_free_at.min(overwritten_until);
            if expires_at > now {
                insert_batch(&mut batches, Batch { permits, expires_at });
            }
        }

        let mut min_refundable_due = ring.min_refundable_due.max(now.saturating_sub(retention - 1));
        if was_full {
            min_refundable_due =
                min_refundable_due.max(oldest_expiry.saturating_sub(period + ring.tick));
        }
        if next.rate.period > period {
            // Overwritten permits will outlast the start of their reservation, so they get slots
            // again. Each permit that is not due stands for at most one in each period until then.
            let not_due = batches
                .iter()
                .filter(|batch| batch.expires_at >= now.saturating_add(period + ring.tick));
            let cycle_count = overwritten_until.saturating_sub(now).div_ceil(period);
            let permits =
                not_due.map(|batch| batch.permits).sum::<u64>().saturating_mul(cycle_count);
            let permits = permits.min(MAX_COUNT - count_permits(&batches));
            insert_batch(&mut batches, Batch { permits, expires_at: overwritten_until });
            // Those that have expired get none, so a refund would remove another grant's.
            let last_lost_expiry = overwritten_until.min(now.saturating_add(ring.tick - 1));
            min_refundable_due =
                min_refundable_due.max((last_lost_expiry + 1).saturating_sub(period));
            overwritten_until = 0;
        }

        let kept_permits = count_permits(&batches);
        let mut capacity = next.rate.count.max(kept_permits);
        if ring.grows_on_demand {
            let added_capacity = if let Edit::AddCapacity(permits) = edit { permits } else { 0 };
            capacity = next.get_key_capacity((kept_permits + added_capacity).min(capacity));
        }
        let convert_expiry = |expiry: u64| (expiry + next.rate.period).saturating_sub(period);
        batches.iter_mut().for_each(|batch| batch.expires_at = convert_expiry(batch.expires_at));
        let (word, successor) = Ring::new(next.rate, capacity, &batches, ring.grows_on_demand);
        let successor = Ring {
            retention,
            min_due: ring.min_due.max(last_dropped_expiry),
            min_refundable_due,
            overwritten_until: convert_expiry(overwritten_until).min(overwritten_until),
            ..successor
        };
        (word, successor)
    }
}
