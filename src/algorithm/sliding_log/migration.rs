//! Builds a retired pool's successor: under another rate, with room to grow, without a
//! reservation, or from another algorithm's balance.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use super::{Batch, Pool, SlidingLog};
use crate::algorithm::{Balance, Edit, rescale_amount};

/// The permits that a larger window lacks after a conversion expire in this many batches.
const CONVERSION_BATCH_COUNT: u64 = 64;

impl SlidingLog {
    /// The used permits count as granted last. Any others that the balance lacks expire at the
    /// window's rate, as a bucket would earn them.
    pub(super) fn convert_balance(&self, balance: Balance, now: u64, is_key: bool) -> (u64, Pool) {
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
        let (word, pool) = Pool::new(self.rate, now, &batches, is_key);
        pool.min_due.store(now, Relaxed);
        (word, pool)
    }

    pub(super) fn migrate_pool(
        &self,
        pool: &Pool,
        word: u64,
        now: u64,
        next: &Self,
        edit: Edit,
    ) -> (u64, Pool) {
        let (snapshot, period) = (pool.load_snapshot(word), self.rate.period);
        let retention = pool.retention.max(next.rate.period);
        let first_index = snapshot
            .find_first_live(now.saturating_add(period).saturating_sub(retention))
            .max(snapshot.get_base() + 1);
        let last_dropped_expiry = snapshot.get_expiry_time(first_index - 1);
        let min_refundable_due =
            pool.min_refundable_due.max((last_dropped_expiry + 1).saturating_sub(period));

        let (mut removed_permits, removed_from) = match edit {
            Edit::RemovePermits { due, permits } if due >= min_refundable_due => {
                (permits, due + period)
            }
            _ => (0, 0),
        };
        let convert_batch = |index| {
            let Batch { permits, expires_at } = snapshot.get_batch(index);
            let removed = if expires_at >= removed_from { removed_permits.min(permits) } else { 0 };
            removed_permits -= removed;
            let expires_at = (expires_at + next.rate.period).saturating_sub(period);
            (permits > removed).then_some(Batch { permits: permits - removed, expires_at })
        };
        let batches: Vec<_> = (first_index..=snapshot.head).filter_map(convert_batch).collect();

        let (word, mut successor) = Pool::new(next.rate, now, &batches, pool.is_key);
        let min_due = pool.min_due.load(Relaxed).max(pool.debt_end.load(Relaxed));
        successor.min_due.store(min_due.max(last_dropped_expiry), Relaxed);
        (successor.min_refundable_due, successor.retention) = (min_refundable_due, retention);
        (word, successor)
    }
}
