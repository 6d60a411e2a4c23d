//! How a store's operations use its [`ServerLimit`]. Its lock precedes every settlement lock.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::Arc;

use super::server_limit::{FOLLOW_DURATION, ServerLimit};
use super::{LockMode, PolicyLayout, ReadTime, Store};
use crate::algorithm::{Decision, QuotaStatus, Request, RequestKind};
use crate::outcome::{Grant, ServerStatus};
use crate::state::Retired;
use crate::sync::{AtomicU64, Mutex, MutexGuard, OnceBox, const_fn, lock_mutex};

/// The most grants like a status's own that are assumed to be in flight although they have been earned back.
const MAX_REFILLED_GRANT_COUNT: u64 = 64;

/// Empty until the store first follows a server. A key's successive stores share it.
pub struct ServerCell(OnceBox<Arc<SharedLimit>>);

struct SharedLimit {
    limit: Mutex<ServerLimit>,
    /// The limit's expiry as of its last grant or status, for a key table's sweeps, which take no lock.
    expires_at: AtomicU64,
}

impl ServerCell {
    const_fn! {
        pub const fn new() -> Self {
            Self(OnceBox::new())
        }
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.get().is_some()
    }

    #[inline]
    fn lock_limit(&self) -> Option<MutexGuard<'_, ServerLimit>> {
        self.0.get().map(|shared| lock_mutex(&shared.limit))
    }

    pub fn get_ready_time(&self, permits: u64) -> u64 {
        self.lock_limit().map_or(0, |limit| limit.get_ready_time(permits, false, 0))
    }

    #[inline]
    pub fn restrict_status(&self, status: QuotaStatus) -> QuotaStatus {
        self.lock_limit().map_or(status, |limit| limit.restrict_status(status))
    }

    pub fn forget_server(&self) {
        self.lock_limit().map(|mut limit| std::mem::take(&mut *limit));
    }

    /// Until when a key needs its store for following a server.
    #[cfg(feature = "keyed")]
    #[inline]
    pub fn get_expiry(&self) -> u64 {
        // Relaxed: it passes the time only under the settlement lock, which an eviction takes.
        self.0.get().map_or(0, |shared| shared.expires_at.load(Relaxed))
    }

    #[cfg(feature = "keyed")]
    pub fn get_heap_bytes(&self) -> usize {
        let get_log_bytes = |shared: &SharedLimit| {
            crate::sync::try_lock_mutex(&shared.limit).map_or(0, |limit| limit.get_heap_bytes())
        };
        // With the box, the reference counts, and the allocator's headers.
        self.0.get().map_or(0, |shared| size_of::<SharedLimit>() + 72 + get_log_bytes(shared))
    }
}

impl<P: PolicyLayout> Store<P> {
    /// The general path of a store that may be following a server.
    #[cold]
    pub(super) fn reserve_under_server(
        &self,
        request: Request,
        time: ReadTime,
    ) -> Result<Decision<Grant>, Retired> {
        let shared = self.server.0.get().expect("the cell is set");
        let mut server = lock_mutex(&shared.limit);
        let (now, pause_end) = (request.get_time(time), self.paused_until.load(Acquire));
        if !server.is_following(now) {
            let decision = self.reserve_after_pause(request, self.get_pause_end(), time)?;
            // Under the lock, unlike `reopen_fast_path`, so no status can start following meanwhile.
            if pause_end <= now.max(Self::FOLLOWING) {
                let _later_pause =
                    self.paused_until.compare_exchange(pause_end, 0, Relaxed, Relaxed);
            }
            return Ok(decision);
        }
        let ready_at = server.get_ready_time(
            request.permits,
            matches!(request.kind, RequestKind::Waiter | RequestKind::Transfer),
            now,
        );
        let sequence = self.sequence.fetch_add(1, AcqRel) + 1;
        let decision =
            self.reserve_after_pause(request, ready_at.max(self.get_pause_end()), time)?;
        if let Ok(grant) = &decision {
            let sequence = self.find_sequence(grant).unwrap_or(sequence);
            server.record_grant(sequence, request.permits, get_due_time(grant, now));
            shared.expires_at.fetch_max(server.get_expiry(), Relaxed);
        }
        Ok(decision)
    }

    /// Records a refund, which is negative, or a charge. Returns whether a grant's permits changed.
    pub(super) fn record_server_charge(
        &self,
        grant: Option<&Grant>,
        permits: i128,
        lock_mode: LockMode,
        time: ReadTime,
    ) -> bool {
        let Some(mut server) =
            self.server.0.get().and_then(|shared| lock_mode.lock_mutex(&shared.limit))
        else {
            return false;
        };
        match grant.filter(|grant| grant.get_permits() > 0) {
            Some(grant) => self.find_sequence(grant).is_some_and(|sequence| {
                server.record_settlement(sequence, grant, permits, get_due_time(grant, time()))
            }),
            None => {
                if server.is_following(time()) {
                    let sequence = self.sequence.fetch_add(1, AcqRel) + 1;
                    server.record_grant(sequence, permits.max(0) as u64, time());
                }
                false
            }
        }
    }

    /// Starts to count grants, and applies the status of a response if there is one.
    pub(super) fn follow_server(
        &self,
        response: Option<(&Grant, ServerStatus)>,
        time: ReadTime,
    ) -> Result<(), Retired> {
        let (now, create_limit) = (time(), || {
            let limit = Mutex::new(ServerLimit::default());
            Box::new(Arc::new(SharedLimit { limit, expires_at: AtomicU64::new(0) }))
        });
        let keep_store = || {
            let shared = self.server.0.get_or_init(create_limit);
            shared.expires_at.fetch_max(now.saturating_add(FOLLOW_DURATION), Relaxed);
        };
        // Under the first member's lock, so that an eviction sees this or precedes it.
        self.get_first_member().run_locked(time, &keep_store)?;
        let shared = self.server.0.get_or_init(create_limit);
        let mut server = lock_mutex(&shared.limit);
        if !server.is_following(now) {
            server.start_following(self.sequence.fetch_add(1, AcqRel) + 1);
        }
        self.close_fast_path();
        server.last_used_at = server.last_used_at.max(Some(now));
        let Some((grant, status)) = response else { return Ok(()) };
        let Some(sequence) = self.find_sequence(grant).filter(|_| !self.is_void(grant)) else {
            return Ok(());
        };
        if grant.get_permits() == 0 {
            // It has no position among the grants, so its status is not known to be the newest.
            return Ok(());
        }
        let mut unlogged = None;
        if !server.is_logged(sequence) {
            let later_permits = self.count_later_permits(grant, time)?;
            if let Some(last) = server.get_unlogged_grant()
                && self.count_later_permits(last, time)? < later_permits
            {
                return Ok(());
            }
            // Much more than is still in use would be a full bucket's idle time.
            let max_refilled = grant.get_permits().saturating_mul(MAX_REFILLED_GRANT_COUNT);
            let QuotaStatus { limit, remaining, .. } = self.get_policy_status(time)?;
            unlogged =
                Some((grant, later_permits.min((limit - remaining).saturating_add(max_refilled))));
        }
        server.apply_status(sequence, grant.get_permits(), unlogged, status, now);
        shared.expires_at.fetch_max(server.get_expiry(), Relaxed);
        Ok(())
    }

    /// What the members' states show of the permits after a grant that precedes the log.
    fn count_later_permits(&self, grant: &Grant, time: ReadTime) -> Result<u64, Retired> {
        let mut min_count = None;
        for (index, member) in self.iter_members().enumerate() {
            if let Some(part) = self.unpack_grant(index, grant, 0)
                && let Some(count) = member.count_later_permits(part, time)?
            {
                // A tuple's receipts are coarse.
                let error = member.get_status(time)?.limit >> (Self::RECEIPT_BITS - 1);
                min_count = min_count.into_iter().chain([count.saturating_sub(error)]).min();
            }
        }
        Ok(min_count.unwrap_or(0))
    }

    /// Makes a successor or a copy of `other` follow the same server.
    #[cfg(feature = "keyed")]
    pub fn share_server(&self, other: &Self) {
        if let Some(limit) = other.server.0.get() {
            self.server.0.get_or_init(|| Box::new(Arc::clone(limit)));
            self.close_fast_path();
        }
    }
}

/// An untimed grant counts as of `now`.
fn get_due_time(grant: &Grant, now: u64) -> u64 {
    if grant.due & crate::outcome::UNTIMED == 0 { grant.due } else { now }
}
