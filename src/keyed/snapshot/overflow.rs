//! The debts of evicted keys, in a snapshot.

use std::hash::{BuildHasher, Hash};

use serde::{Deserialize, Serialize};

use crate::algorithm::Debt;
use crate::algorithm::any::AnyAlgorithm;
use crate::algorithm::saved::{MAX_VALUE, RestoreTime, get_time_left};
use crate::keyed::entry::Debts;
use crate::keyed::overflow::{Overflow, OverflowCells, bound_debt, hash_key, raise_cell};
use crate::keyed::table::KeyTable;
use crate::policy::{AnyPolicy, Policy};
use crate::sync::lock_mutex;

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedOverflow {
    seed: u64,
    /// Tells whether the restoring program hashes keys the same way, which `Hash` does not promise.
    first_key_hash: Option<u32>,
    cell_count: u32,
    /// Each is a cell's index, a member's index, the permits, the time until they are repaid, and a pause's length.
    debts: Vec<(u32, u8, u64, u64, u64)>,
}

impl SavedOverflow {
    pub fn save_cells<K: Hash>(
        overflow: &Overflow,
        first_key: Option<&K>,
        policies: &[AnyPolicy],
        now: u64,
    ) -> Option<Self> {
        let saved = overflow.read_cells(|cells| {
            let debts = cells.records.iter().enumerate().filter_map(|(index, record)| {
                let (cell_index, member, (debt, paused_until)) =
                    (index / policies.len(), index % policies.len(), *lock_mutex(record));
                let debt =
                    bound_debt(debt, &cells.policy.algorithms[member], &policies[member].0, now);
                let [repaid_in, paused_for] =
                    [debt.repaid_at, paused_until].map(|time| get_time_left(time, now));
                (repaid_in.max(paused_for) > 0).then_some((
                    cell_index as u32,
                    member as u8,
                    debt.permits.min(MAX_VALUE),
                    repaid_in,
                    paused_for,
                ))
            });
            Self {
                seed: cells.seed,
                first_key_hash: first_key.map(|key| hash_key(cells.seed, key) as u32),
                cell_count: cells.get_cell_count() as u32,
                debts: debts.collect(),
            }
        });
        saved.filter(|saved| !saved.debts.is_empty())
    }

    pub fn restore_cells<K: Hash + Eq + Clone, P: Policy, S: BuildHasher>(
        &self,
        table: &KeyTable<K, P, S>,
        first_key: Option<&K>,
        algorithms: &[AnyAlgorithm],
        RestoreTime { now, age, .. }: RestoreTime,
    ) {
        let get_time =
            |time_left: u64| if time_left > age { now.saturating_add(time_left - age) } else { 0 };
        let live_debts = self.debts.iter().filter_map(
            |&(cell_index, member, permits, repaid_in, paused_for)| {
                let mut debts = Debts { paused_until: get_time(paused_for), ..Debts::default() };
                debts.members[usize::from(member)] =
                    Debt { permits, repaid_at: get_time(repaid_in) };
                (debts.get_repayment_time() > now).then_some((cell_index as usize, debts))
            },
        );
        let merge_debts = |merged: Debts, debts: Debts| Debts {
            members: std::array::from_fn(|index| {
                merged.members[index].merge_with(debts.members[index], now)
            }),
            paused_until: merged.paused_until.max(debts.paused_until),
        };
        let Some(largest_debts) = live_debts.clone().map(|(_, debts)| debts).reduce(merge_debts)
        else {
            return;
        };
        let has_same_hash = first_key
            .is_some_and(|key| Some(hash_key(self.seed, key) as u32) == self.first_key_hash);
        let (default, cell_count) = (lock_mutex(&table.default).clone(), self.cell_count as usize);
        // A table without a budget in bytes must not allocate whatever a snapshot says.
        let create = || {
            table.create_overflow_cells(
                &default.debt_policy,
                Some(self.seed),
                cell_count.min(1 << 24),
            )
        };
        table.overflow.raise_debts(true, create, |cells: &OverflowCells| {
            let raise_cells = |(first_index, debts): (usize, Debts), step: usize| {
                let indices =
                    (first_index % cells.get_cell_count()..cells.get_cell_count()).step_by(step);
                indices
                    .map(|index| raise_cell(cells, index as u64, &debts, algorithms, now))
                    .fold(0, u64::max)
            };
            match has_same_hash && cells.seed == self.seed {
                true => {
                    live_debts.clone().map(|cell| raise_cells(cell, cell_count)).fold(0, u64::max)
                }
                false => raise_cells((0, largest_debts), 1),
            }
        });
    }

    pub fn sum_values(&self) -> u64 {
        let values =
            self.debts.iter().flat_map(|&(cell_index, member, permits, repaid_in, paused_for)| {
                [cell_index.into(), member.into(), permits, repaid_in, paused_for]
            });
        values.chain([self.seed, self.cell_count.into()]).fold(0, u64::wrapping_add)
    }

    pub fn is_valid_for(&self, member_count: usize) -> bool {
        self.cell_count.is_power_of_two()
            && self.debts.iter().all(|&(cell_index, member, ..)| {
                cell_index < self.cell_count && usize::from(member) < member_count
            })
    }
}
