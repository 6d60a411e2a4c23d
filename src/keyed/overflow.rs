//! The debts of keys that a full table has evicted, as maxima by hash. New keys start from them.
//!
//! A key's cell is written and read under its shard's lock, so its own debt is always there for it.
//! The hash is not the table's, since another process must compute it for a snapshot.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;

use super::entry::Debts;
use crate::algorithm::any::AnyAlgorithm;
use crate::algorithm::{Algorithm, Debt, Edit, Origin};
use crate::sync::{Mutex, RwLock, UnorderedU64, lock_mutex};

/// The policy that debts are counted under, and its version as a default.
#[derive(Clone)]
pub struct DebtPolicy {
    pub algorithms: Vec<AnyAlgorithm>,
    pub version: u64,
}

/// A member's debt, and the end of the key's pause.
pub type Record = (Debt, u64);

pub struct OverflowCells {
    pub seed: u64,
    pub policy: DebtPolicy,
    /// A power of two of cells, each with a record for every member.
    pub records: Box<[Mutex<Record>]>,
    /// Not 0 once a debt is under a key's own policy. Then none is ever lowered.
    has_foreign_debts: UnorderedU64,
}

pub struct Overflow {
    cells: RwLock<Option<OverflowCells>>,
    /// No debt is repaid later.
    expiry: UnorderedU64,
}

/// What `debt` is after a change from `previous` to `next`.
fn convert_debt(debt: Debt, previous: &AnyAlgorithm, next: &AnyAlgorithm, now: u64) -> Debt {
    if previous == next || debt.repaid_at <= now {
        return debt;
    }
    let (word, state) = previous.create_state(now, Origin::Key(debt));
    let (word, state) = previous.migrate_state(&state, word, now, next, Edit::None);
    next.get_debt(&state, word, now)
}

pub fn hash_key<Q: Hash + ?Sized>(seed: u64, key: &Q) -> u64 {
    let mut hasher = siphasher::sip::SipHasher13::new_with_keys(seed, 0);
    key.hash(&mut hasher);
    hasher.finish()
}

impl OverflowCells {
    /// The most cells that fit in `max_bytes`, up to about `cell_count`.
    pub fn new(policy: DebtPolicy, seed: Option<u64>, cell_count: usize, max_bytes: u64) -> Self {
        let member_count = policy.algorithms.len();
        let fitting_count = max_bytes / (member_count * size_of::<Mutex<Record>>()) as u64;
        let cell_count = 1 << (cell_count as u64).min(fitting_count).max(1).ilog2();
        Self {
            seed: seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 12),
            policy,
            records: (0..cell_count * member_count)
                .map(|_| Mutex::new(Record::default()))
                .collect(),
            has_foreign_debts: UnorderedU64::new(0),
        }
    }

    pub fn get_cell_count(&self) -> usize {
        self.records.len() / self.policy.algorithms.len()
    }

    pub fn get_cell(&self, hash: u64) -> &[Mutex<Record>] {
        let member_count = self.policy.algorithms.len();
        &self.records[(hash as usize & (self.get_cell_count() - 1)) * member_count..]
            [..member_count]
    }
}

/// A bound under both policies, which differ only while `set_policy` is under way.
pub fn bound_debt(debt: Debt, previous: &AnyAlgorithm, next: &AnyAlgorithm, now: u64) -> Debt {
    debt.merge_with(convert_debt(debt, previous, next, now), now)
}

impl Overflow {
    pub fn new() -> Self {
        Self { cells: RwLock::new(None), expiry: UnorderedU64::new(0) }
    }

    #[inline]
    pub fn has_debts(&self, now: u64) -> bool {
        self.expiry.load(Relaxed) > now
    }

    pub fn read_cells<T>(&self, read: impl FnOnce(&OverflowCells) -> T) -> Option<T> {
        self.cells.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(read)
    }

    fn change_cells(&self, change: impl FnOnce(&mut Option<OverflowCells>)) {
        change(&mut self.cells.write().unwrap_or_else(PoisonError::into_inner));
    }

    /// Raises `debts` to those of the key's cell, for a new key under `policy`.
    pub fn load_debts<Q: Hash + ?Sized>(
        &self,
        key: &Q,
        debts: &mut Debts,
        policy: &DebtPolicy,
        now: u64,
    ) {
        let is_loaded = self.read_cells(|cells| {
            for (index, record) in cells.get_cell(hash_key(cells.seed, key)).iter().enumerate() {
                let (debt, paused_until) = *lock_mutex(record);
                let debt = bound_debt(
                    debt,
                    &cells.policy.algorithms[index],
                    &policy.algorithms[index],
                    now,
                );
                debts.members[index] = debts.members[index].merge_with(debt, now);
                debts.paused_until = debts.paused_until.max(paused_until);
            }
        });
        if is_loaded.is_none() {
            // The clock has stepped back to before the cells were freed.
            debts.paused_until = self.expiry.load(Relaxed);
        }
    }

    /// Runs `raise` on the cells, which `create` makes if there are none, and returns when its debts are repaid.
    pub fn raise_debts(
        &self,
        is_foreign: bool,
        create: impl Fn() -> OverflowCells,
        raise: impl Fn(&OverflowCells) -> u64,
    ) {
        let raise = |cells: &OverflowCells| {
            cells.has_foreign_debts.fetch_or(is_foreign.into(), Relaxed);
            self.expiry.fetch_max(raise(cells), Relaxed);
        };
        if self.read_cells(raise).is_none() {
            self.change_cells(|cells| raise(cells.get_or_insert_with(create)));
        }
    }

    #[cfg(feature = "serde")]
    pub fn copy_cells(&self) -> Self {
        let cells = self.read_cells(|cells| OverflowCells {
            policy: cells.policy.clone(),
            records: cells.records.iter().map(|debt| Mutex::new(*lock_mutex(debt))).collect(),
            has_foreign_debts: UnorderedU64::new(0),
            ..*cells
        });
        Self { cells: RwLock::new(cells), ..Self::new() }
    }

    /// Converts every debt to a newer default.
    pub fn change_policy(&self, next: DebtPolicy, now: u64) {
        self.change_cells(|cells| {
            let Some(cells) = cells.as_mut().filter(|cells| cells.policy.version < next.version)
            else {
                return;
            };
            let convert =
                if cells.has_foreign_debts.load(Relaxed) == 0 { convert_debt } else { bound_debt };
            for (debt, (previous, next)) in cells
                .records
                .iter()
                .zip(cells.policy.algorithms.iter().zip(&next.algorithms).cycle())
            {
                let (debt, _) = &mut *lock_mutex(debt);
                *debt = convert(*debt, previous, next, now);
                self.expiry.fetch_max(debt.repaid_at, Relaxed);
            }
            cells.policy = next;
        });
    }

    /// Frees the cells if every debt has been repaid by `now`. It never waits.
    pub fn free_repaid(&self, now: u64) {
        if (1..=now).contains(&self.expiry.load(Relaxed))
            && let Ok(mut cells) = self.cells.try_write()
        {
            cells.take_if(|_| !self.has_debts(now));
        }
    }
}

/// Raises `cell` to `debts`, which are under `policy`, and returns when those are repaid.
pub fn raise_cell(
    cells: &OverflowCells,
    hash: u64,
    debts: &Debts,
    policy: &[AnyAlgorithm],
    now: u64,
) -> u64 {
    let raise_debt = |(index, stored): (usize, &Mutex<Record>)| {
        let debt =
            bound_debt(debts.members[index], &policy[index], &cells.policy.algorithms[index], now);
        let (stored, paused_until) = &mut *lock_mutex(stored);
        (*stored, *paused_until) =
            (stored.merge_with(debt, now), debts.paused_until.max(*paused_until));
        debt.repaid_at.max(debts.paused_until)
    };
    cells.get_cell(hash).iter().enumerate().map(raise_debt).fold(0, u64::max)
}
