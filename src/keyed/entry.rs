//! The state of a key that needs more than one word: a window, a tuple, a policy of its own, a
//! pause, or a settlement ledger.

use std::sync::atomic::Ordering::Relaxed;

use crate::algorithm::{Debt, Origin};
use crate::policy::Policy;
use crate::store::{MAX_MEMBERS, Member, Store};
use crate::sync::AtomicU64;

/// A debt for each member of a policy.
pub type Debts = [Debt; MAX_MEMBERS];

/// The origin of each member of a key with these debts.
#[inline]
pub fn start_from_debts(debts: Debts) -> impl Fn(usize) -> Origin<'static> {
    move |index| Origin::Key(debts[index])
}

/// The `policy_version` of a key whose caller supplied its policy. Any default replaces that.
pub const SUPPLIED_POLICY: u64 = 0;

/// The `policy_version` of a key whose policy was set. No default replaces that.
pub const PINNED_POLICY: u64 = u64::MAX;

pub struct KeyEntry<P: Policy> {
    pub store: Store<P>,
    /// The version of the default policy that the key has. Written under the shard's lock.
    pub policy_version: AtomicU64,
    initial_version: u64,
    /// What the budget counts for this entry, and the migrations that it reflects.
    pub counted_bytes: AtomicU64,
    counted_migrations: AtomicU64,
}

impl<P: Policy> KeyEntry<P> {
    pub fn new<'a>(
        policy: &P,
        policy_version: u64,
        now: u64,
        get_origin: impl Fn(usize) -> Origin<'a>,
        state_id: u64,
        sequence: u64,
    ) -> Self {
        let members = policy.create_members(now, get_origin);
        Self {
            store: Store::new(members, state_id, sequence),
            policy_version: AtomicU64::new(policy_version),
            initial_version: policy_version,
            counted_bytes: AtomicU64::new(0),
            counted_migrations: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn get_policy_version(&self) -> u64 {
        // Relaxed: a stale value only sends the caller to the lock, or decides as just before a change.
        self.policy_version.load(Relaxed)
    }

    /// Whether the entry has had no policy but this version of the default.
    pub fn had_only_version(&self, version: u64) -> bool {
        self.initial_version == version && self.count_migrations() == 0
    }

    #[inline]
    fn count_migrations(&self) -> u64 {
        self.store.iter_members().map(Member::count_migrations).sum()
    }

    #[inline]
    pub fn has_uncounted_migrations(&self) -> bool {
        self.count_migrations() != self.counted_migrations.load(Relaxed)
    }

    pub fn measure_bytes(&self, now: u64) -> u64 {
        self.counted_migrations.store(self.count_migrations(), Relaxed);
        // With the reference counts, and the allocator's headers.
        (size_of::<Self>()
            + 32
            + self.store.iter_members().map(|member| member.get_usage(now).0 + 16).sum::<usize>())
            as u64
    }

    /// Until when open grants depend on the settlement ledgers.
    pub fn get_ledger_expiry(&self, now: u64) -> u64 {
        self.store.iter_members().map(|member| member.get_usage(now).1).max().unwrap_or(0)
    }

    pub fn get_debts(&self, now: u64) -> Debts {
        self.collect_debts(|member| member.get_debt(now, self.store.get_pause_end()))
    }

    /// Retires every member, and returns their last debts.
    pub fn evict_members(&self, now: u64) -> Debts {
        self.collect_debts(|member| member.evict_state(now, &|| self.store.get_pause_end()))
    }

    fn collect_debts(&self, get_debt: impl Fn(&dyn Member) -> Debt) -> Debts {
        let mut debts = Debts::default();
        debts
            .iter_mut()
            .zip(self.store.iter_members())
            .for_each(|(debt, member)| *debt = get_debt(member));
        debts
    }
}
