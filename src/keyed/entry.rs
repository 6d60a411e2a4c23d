//! The state of a key that needs more than one word: a window, a tuple, an unlisted or
//! pinned policy, a pause, or a settlement ledger.

use std::sync::atomic::Ordering::Relaxed;

use super::plans::{Plan, UNLISTED_PLAN, tag_state_id};
use crate::algorithm::{Debt, Origin};
use crate::policy::Policy;
use crate::store::{LockMode, MAX_MEMBERS, Member, ReadTime, Store};
use crate::sync::{AtomicU64, UnorderedU64};

/// What a key without a slot starts from.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Debts {
    pub members: [Debt; MAX_MEMBERS],
    pub paused_until: u64,
}

impl Debts {
    pub fn from_first(debt: Debt) -> Self {
        Self { members: [debt, Debt::default(), Debt::default(), Debt::default()], paused_until: 0 }
    }

    /// The origin of each member.
    #[inline]
    pub fn get_origins(&self) -> impl Fn(usize) -> Origin<'static> {
        move |index| Origin::Key(self.members[index])
    }

    #[inline]
    pub fn get_repayment_time(&self) -> u64 {
        self.members.iter().map(|debt| debt.repaid_at).fold(self.paused_until, u64::max)
    }

    /// Orders keys by how much evicting them would cost others: a pause most, and then permits.
    pub fn get_rank(&self, now: u64) -> Rank {
        let live = self.members.iter().filter(|debt| debt.repaid_at > now);
        let permits = live.map(|debt| debt.permits).fold(0, u64::saturating_add);
        (self.paused_until > now, permits, self.get_repayment_time().max(now))
    }
}

pub type Rank = (bool, u64, u64);

pub struct KeyEntry<P: Policy> {
    pub store: Store<P>,
    /// Written under the shard's lock.
    plan: AtomicU64,
    /// The permits and the repayment time of the key's debt under its earlier plans. A smaller plan
    /// forgets some of that, and the key has not recovered until it is repaid. Also written under the lock.
    earlier_debt: [UnorderedU64; 2],
    /// What the budget counts for this entry, and the migrations that it reflects.
    pub counted_bytes: AtomicU64,
    counted_migrations: AtomicU64,
}

impl<P: Policy> KeyEntry<P> {
    pub fn new<'a>(
        policy: &P,
        plan: Plan,
        now: u64,
        get_origin: impl Fn(usize) -> Origin<'a>,
        state_id: u64,
        sequence: u64,
    ) -> Self {
        let members = policy.create_members(now, get_origin);
        Self::from_store(Store::new(members, tag_state_id(state_id, plan), sequence), plan)
    }

    /// As [`Store::take_grown_store`]. The caller holds the shard's lock.
    pub fn take_grown_entry(&self, now: u64) -> Option<Self> {
        let entry = Self::from_store(self.store.take_grown_store(now)?, self.get_plan());
        entry.raise_earlier_debt(self.get_earlier_debt(), now);
        Some(entry)
    }

    fn from_store(store: Store<P>, plan: Plan) -> Self {
        Self {
            store,
            plan: AtomicU64::new(plan.into()),
            earlier_debt: Default::default(),
            counted_bytes: AtomicU64::new(0),
            counted_migrations: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn get_plan(&self) -> Plan {
        // Relaxed: a stale value only sends the caller to the lock, or decides as just before a change.
        self.plan.load(Relaxed) as Plan
    }

    /// `state_id` has no tag.
    pub fn set_plan(&self, plan: Plan, state_id: u64) {
        self.plan.store(plan.into(), Relaxed);
        self.store.replace_state_id(tag_state_id(state_id, plan));
    }

    /// The caller holds the shard's lock. Later grants get numbers from the shard's on, so that they
    /// follow its changes of the default once the key is a word again.
    pub fn change_policy(&self, policy: &P, shard_sequence: u64, time: ReadTime) {
        self.store.raise_sequence(shard_sequence);
        self.store
            .set_policy(policy, time)
            .expect("an entry is only evicted under its shard's lock");
    }

    pub fn get_earlier_debt(&self) -> Debt {
        let [permits, repaid_at] = self.earlier_debt.each_ref().map(|value| value.load(Relaxed));
        Debt { permits, repaid_at }
    }

    pub fn raise_earlier_debt(&self, debt: Debt, now: u64) {
        let Debt { permits, repaid_at } = self.get_earlier_debt().merge_with(debt, now);
        self.earlier_debt
            .iter()
            .zip([permits, repaid_at])
            .for_each(|(cell, value)| cell.store(value, Relaxed));
    }

    /// Whether no member has been in use since `time`, whatever the pause.
    pub fn is_unused(&self, time: u64, now: u64) -> bool {
        let is_unused = |member: &dyn Member| {
            member.get_status(&|| now).is_ok_and(|status| status.reset_at <= time)
        };
        self.get_earlier_debt().repaid_at.max(self.store.server.get_expiry()) <= time
            && self.store.iter_members().all(is_unused)
    }

    /// A hint that `export_word` would succeed, for an entry whose policy is inline.
    pub fn fits_in_word(&self, now: u64) -> bool {
        self.store
            .get_first_member()
            .get_usage()
            .1
            .max(self.store.get_pause_end())
            .max(self.store.server.get_expiry())
            .max(self.get_earlier_debt().repaid_at)
            <= now
    }

    /// As [`Member::export_word`].
    pub fn export_word(&self, now: u64, write_successor: &dyn Fn(u64, u64)) -> bool {
        self.get_plan() < UNLISTED_PLAN
            && self.store.get_first_member().export_word(
                now,
                &|| self.store.get_pause_end().max(self.store.server.get_expiry()) > now,
                write_successor,
            )
    }

    /// The word of an unpublished entry, if that describes it.
    pub fn take_word(&self, now: u64) -> Option<u64> {
        let word = std::cell::Cell::new(0);
        self.export_word(now, &|value, _| word.set(value)).then(|| word.get())
    }

    #[inline]
    fn count_migrations(&self) -> u64 {
        self.store.iter_members().map(Member::count_migrations).sum()
    }

    #[inline]
    pub fn has_uncounted_migrations(&self) -> bool {
        self.count_migrations() != self.counted_migrations.load(Relaxed)
    }

    pub fn has_uncounted_bytes(&self) -> bool {
        self.measure_bytes() != self.counted_bytes.load(Relaxed)
    }

    fn measure_bytes(&self) -> u64 {
        // With the reference counts, and the allocator's headers.
        (size_of::<Self>()
            + 32
            + self.store.server.get_heap_bytes()
            + self.store.iter_members().map(|member| member.get_usage().0 + 16).sum::<usize>())
            as u64
    }

    /// Returns the bytes that were counted before, and now.
    pub fn recount_bytes(&self) -> (u64, u64) {
        self.counted_migrations.store(self.count_migrations(), Relaxed);
        let (previous, bytes) = (self.counted_bytes.load(Relaxed), self.measure_bytes());
        self.counted_bytes.store(bytes, Relaxed);
        (previous, bytes)
    }

    pub fn get_debts(&self, now: u64) -> Debts {
        let mut debts = Debts { paused_until: self.store.get_pause_end(), ..Debts::default() };
        for (debt, member) in debts.members.iter_mut().zip(self.store.iter_members()) {
            *debt = member.get_debt(now).merge_with(self.get_earlier_debt(), now);
        }
        debts
    }

    /// Retires every member, and returns their last debts. If `is_evictable` rejects those, or a lock
    /// is not free, nothing has changed; callers who met it retired are waiting for the shard's lock.
    pub fn evict_members(
        &self,
        now: u64,
        lock_mode: LockMode,
        is_evictable: impl Fn(&Debts) -> bool,
    ) -> Option<Debts> {
        let (mut debts, members) = (Debts::default(), self.store.iter_members());
        let evict = |(debt, member): (&mut Debt, &dyn Member)| {
            member
                .evict_state(now, lock_mode)
                .map(|last| *debt = last.merge_with(self.get_earlier_debt(), now))
        };
        let evicted_count = debts.members.iter_mut().zip(members).map_while(evict).count();
        // A pause takes the first member's lock, so none follows.
        debts.paused_until = self.store.get_pause_end();
        if evicted_count == P::COUNT && is_evictable(&debts) {
            return Some(debts);
        }
        self.store.iter_members().take(evicted_count).for_each(|member| member.restore_word(None));
        None
    }
}
