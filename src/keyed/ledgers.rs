//! The ledgers of inline keys that have been refunded. A decision never reads one, so the key's word
//! stays in its slot.

use std::collections::BTreeMap;

use crate::algorithm::Ledger;
use crate::algorithm::ledger::BucketLedger;

/// By slot index.
#[derive(Default)]
pub struct KeyLedgers {
    ledgers: BTreeMap<usize, Box<BucketLedger>>,
    bytes: usize,
}

/// A node of the map, which one ledger may have to itself.
const NODE_BYTES: usize = 208;

/// With its share of the map's other nodes, and the allocator's headers.
fn measure_bytes(ledger: &BucketLedger) -> usize {
    size_of::<BucketLedger>() + ledger.get_heap_bytes() + 80
}

impl KeyLedgers {
    #[inline]
    pub fn get_ledger(&self, index: usize) -> Option<&BucketLedger> {
        self.ledgers.get(&index).map(|ledger| &**ledger)
    }

    pub fn insert_ledger(&mut self, index: usize, ledger: Box<BucketLedger>) {
        self.bytes += measure_bytes(&ledger);
        self.bytes -= self.ledgers.insert(index, ledger).map_or(0, |old| measure_bytes(&old));
    }

    #[inline]
    pub fn take_ledger(&mut self, index: usize) -> Option<Box<BucketLedger>> {
        // Cheaper than `remove` on an empty map, which a rebuild calls for every key.
        self.get_ledger(index)?;
        let ledger = self.ledgers.remove(&index)?;
        self.bytes -= measure_bytes(&ledger);
        if self.ledgers.is_empty() {
            // Frees the last node.
            *self = Self::default();
        }
        Some(ledger)
    }

    pub fn drop_expired(&mut self, now: u64) {
        let expired = self.ledgers.iter().filter(|(_, ledger)| ledger.get_expiry() <= now);
        for index in expired.map(|(index, _)| *index).collect::<Vec<_>>() {
            self.take_ledger(index);
        }
    }

    pub fn get_bytes(&self) -> usize {
        self.bytes + if self.ledgers.is_empty() { 0 } else { NODE_BYTES }
    }
}
