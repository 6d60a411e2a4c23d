//! The key table's memory: the crate's only `unsafe` code, behind two safe types.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::state::AtomicState;
use crate::sync::{
    AtomicPtr, AtomicU64, Mutex, UnsafeCell, get_core_count, lock_mutex, thread_local,
};

/// An array of `Option<Arc<T>>` that is read without touching a reference count.
///
/// A reader publishes the pointer in a hazard slot, then checks that it is still current. A writer
/// replaces the pointer, then reads every hazard slot with a read-modify-write. On one slot, either
/// the reader's write comes first and the writer sees it, or it comes second and the reader sees
/// the replacement. For that, every write to a slot is a read-modify-write: a store would end the
/// writer's release sequence.
///
/// On 10,000 integer keys and one thread, a decision took 1.1 times as long with arc-swap,
/// and 1.15 times with seize.
pub struct ArcCells<T> {
    cells: Box<[AtomicPtr<T>]>,
    /// The address that a reader is using, or 0. The length is a power of two.
    hazards: Box<[CachePadded<AtomicU64>]>,
    /// Readers that found no free hazard slot. While there are any, nothing is freed.
    overflow_readers: AtomicU64,
    /// For each cell, so that writers of different cells never wait for each other.
    replaced: Box<[Mutex<Vec<Arc<T>>>]>,
    owned: PhantomData<Arc<T>>,
}

pub struct CellGuard<'a, T> {
    value: NonNull<T>,
    /// A hazard slot or `overflow_readers`, and what this guard has added to it.
    hazard: &'a AtomicU64,
    amount: u64,
}

// The hazard slot that this thread tries first.
thread_local!(static HAZARD_HINT: Cell<usize> = const { Cell::new(0) });

impl<T> ArcCells<T> {
    pub fn new(length: usize) -> Self {
        let hazard_count =
            if cfg!(atomic_limiter_loom) { 1 } else { (4 * get_core_count()).next_power_of_two() };
        Self {
            cells: (0..length).map(|_| AtomicPtr::new(null_mut())).collect(),
            hazards: (0..hazard_count).map(|_| CachePadded::new(AtomicU64::new(0))).collect(),
            overflow_readers: AtomicU64::new(0),
            replaced: (0..length).map(|_| Mutex::new(Vec::new())).collect(),
            owned: PhantomData,
        }
    }

    /// `None` also if this thread's hazard slot is in use, or the cell changes meanwhile.
    #[inline(always)]
    pub fn try_load_cell(&self, index: usize) -> Option<CellGuard<'_, T>> {
        let (cell, hazard) =
            (self.cells.get(index)?, self.hazards.get(HAZARD_HINT.with(Cell::get))?);
        // Relaxed: the pointer is not used until it has been loaded again.
        let address = NonNull::new(cell.load(Relaxed))?.addr().get() as u64;
        // Pairs with `free_replaced`.
        hazard.compare_exchange(0, address, AcqRel, Relaxed).ok()?;
        // Pairs with `replace_cell`: the value is initialised.
        let value =
            NonNull::new(cell.load(Acquire)).filter(|value| value.addr().get() as u64 == address);
        let guard =
            CellGuard { value: value.unwrap_or(NonNull::dangling()), hazard, amount: address };
        value.map(|_| guard)
    }

    #[inline]
    pub fn load_cell(&self, index: usize) -> Option<CellGuard<'_, T>> {
        self.try_load_cell(index).or_else(|| self.load_contended(&self.cells[index]))
    }

    /// The slot was in use, or the cell has changed. The next call tries another slot.
    #[cold]
    #[inline(never)]
    fn load_contended(&self, cell: &AtomicPtr<T>) -> Option<CellGuard<'_, T>> {
        NonNull::new(cell.load(Relaxed))?;
        // Random, so that two threads on one slot do not move in step.
        let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        HAZARD_HINT.with(|hint| hint.set(random as usize & (self.hazards.len() - 1)));
        // Pairs with `free_replaced`, as a hazard slot does.
        self.overflow_readers.fetch_add(1, AcqRel);
        let value = NonNull::new(cell.load(Acquire));
        let guard = CellGuard {
            value: value.unwrap_or(NonNull::dangling()),
            hazard: &self.overflow_readers,
            amount: 1,
        };
        value.map(|_| guard)
    }

    pub fn replace_cell(&self, index: usize, value: Option<Arc<T>>) {
        let pointer = value.map_or(null_mut(), |value| Arc::into_raw(value).cast_mut());
        let previous = self.cells[index].swap(pointer, AcqRel);
        if !previous.is_null() {
            // SAFETY: it came from `Arc::into_raw`, and the swap gave this thread that reference.
            lock_mutex(&self.replaced[index]).push(unsafe { Arc::from_raw(previous) });
            self.free_replaced(index);
        }
    }

    /// Drops a cell's replaced values that no reader is using.
    pub fn free_replaced(&self, index: usize) {
        let mut replaced = lock_mutex(&self.replaced[index]);
        if replaced.is_empty() || self.overflow_readers.fetch_add(0, AcqRel) != 0 {
            return;
        }
        let is_in_use = |value: &Arc<T>| {
            self.hazards
                .iter()
                .any(|hazard| hazard.fetch_add(0, AcqRel) == Arc::as_ptr(value).addr() as u64)
        };
        replaced.retain(is_in_use);
    }
}

impl<T> Drop for ArcCells<T> {
    fn drop(&mut self) {
        for pointer in
            self.cells.iter().map(|cell| cell.load(Relaxed)).filter(|pointer| !pointer.is_null())
        {
            // SAFETY: it came from `Arc::into_raw`, and no guard outlives `self`.
            drop(unsafe { Arc::from_raw(pointer) });
        }
    }
}

impl<T> Deref for CellGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value was current after the hazard was published, so `free_replaced` keeps
        // its `Arc` until this guard is dropped.
        unsafe { self.value.as_ref() }
    }
}

impl<T> Drop for CellGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Pairs with `free_replaced`: this reader's accesses precede the drop of the value.
        self.hazard.fetch_sub(self.amount, Release);
    }
}

const GROUP_SIZE: usize = 8;
const LOW_BITS: u64 = 0x0101_0101_0101_0101;
const HIGH_BITS: u64 = LOW_BITS << 7;
/// The tag of a removed key. An empty slot's is 0, and a live key's has its high bit set.
const REMOVED: u64 = 1;

struct Slot<K> {
    word: AtomicState,
    /// Initialised if and only if the slot's tag is not 0, and never written after that.
    key: UnsafeCell<MaybeUninit<K>>,
}

/// An open-addressing hash table of fixed size, with one writer and any number of readers.
///
/// Each slot has a tag byte, and eight tags form a group. A group fills from its lowest byte, and a
/// slot is never reused.
pub struct Slots<K> {
    /// The length is a power of two.
    groups: Box<[AtomicU64]>,
    slots: Box<[Slot<K>]>,
    /// 1 while a [`SlotWriter`] exists.
    has_writer: AtomicU64,
}

// SAFETY: a key is written once, by the one writer, before its tag is released. Other threads only
// get `&K`, and the thread that drops the table drops keys that another thread inserted.
unsafe impl<K: Send + Sync> Sync for Slots<K> {}

#[inline(always)]
fn get_tag(hash: u64) -> u64 {
    (hash >> 48) & 0x7F | 0x80
}

/// Prefetches what `by_slot` holds for the first group of `hash`. In a large table, those cache
/// misses then overlap with the miss on the tags.
#[inline(always)]
pub fn prefetch_group<T>(by_slot: &[T], hash: u64) {
    prefetch_slots(
        by_slot,
        ((hash >> 20) as usize).wrapping_mul(GROUP_SIZE) & by_slot.len().wrapping_sub(1),
    );
}

#[inline(always)]
fn prefetch_slots<T>(by_slot: &[T], start: usize) {
    let (address, length) =
        (by_slot.as_ptr().wrapping_add(start).cast::<i8>(), GROUP_SIZE * size_of::<T>());
    // A group fills from its start, so the last lines of a large one are seldom read.
    for offset in [0, 64, 128] {
        prefetch_address(address.wrapping_add(offset.min(length - 1)));
    }
}

/// Prefetches every cache line of `value`, so that their misses overlap.
#[inline(always)]
pub fn prefetch_value<T>(value: &T) {
    for offset in (0..size_of::<T>()).step_by(64) {
        prefetch_address(std::ptr::from_ref(value).cast::<i8>().wrapping_add(offset));
    }
}

#[inline(always)]
fn prefetch_address(_address: *const i8) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    // SAFETY: the target has SSE, and a prefetch accesses no memory.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address, std::arch::x86_64::_MM_HINT_T0);
    }
}

impl<K> Slots<K> {
    pub const BYTES_PER_SLOT: usize = size_of::<Slot<K>>() + 1;

    /// The slots needed for `key_count` keys.
    pub fn get_slot_count(key_count: usize) -> usize {
        (key_count * 8).div_ceil(7).next_power_of_two().max(GROUP_SIZE)
    }

    pub fn new(key_count: usize) -> Self {
        let slot_count = Self::get_slot_count(key_count);
        let create_slot =
            |_| Slot { word: AtomicState::new(0), key: UnsafeCell::new(MaybeUninit::uninit()) };
        Self {
            groups: (0..slot_count / GROUP_SIZE).map(|_| AtomicU64::new(0)).collect(),
            slots: (0..slot_count).map(create_slot).collect(),
            has_writer: AtomicU64::new(0),
        }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// How many keys may ever be inserted. One slot in eight stays empty, which ends every probe.
    pub fn get_key_capacity(&self) -> usize {
        self.slots.len() / 8 * 7
    }

    /// # Safety
    /// The caller has acquired a tag for `index` that is not 0.
    #[inline(always)]
    unsafe fn get_entry(&self, index: usize) -> (&K, &AtomicState) {
        // SAFETY: there is a slot for every tag, and its key was written before the tag.
        unsafe {
            let slot = self.slots.get_unchecked(index);
            (slot.key.with(|key| (*key).assume_init_ref()), &slot.word)
        }
    }

    /// The index and the word of the live key with this hash that `is_match` accepts.
    #[inline(always)]
    pub fn find_key(
        &self,
        hash: u64,
        is_match: impl Fn(&K) -> bool,
    ) -> Option<(usize, &AtomicState)> {
        let (mask, pattern) = (self.groups.len() - 1, get_tag(hash) * LOW_BITS);
        let (mut group_index, mut step) = ((hash >> 20) as usize & mask, 0);
        prefetch_slots(&self.slots, group_index * GROUP_SIZE);
        loop {
            // SAFETY: the index is masked. The load pairs with the store in `insert_key`.
            let group = unsafe { self.groups.get_unchecked(group_index) }.load(Acquire);
            let difference = group ^ pattern;
            let mut candidates = difference.wrapping_sub(LOW_BITS) & !difference & HIGH_BITS;
            while candidates != 0 {
                let index = group_index * GROUP_SIZE + candidates.trailing_zeros() as usize / 8;
                // SAFETY: `!difference` has the high bit only where the tag has, as `pattern` does.
                let (key, word) = unsafe { self.get_entry(index) };
                if is_match(key) {
                    return Some((index, word));
                }
                candidates &= candidates - 1;
            }
            if group >> 56 == 0 {
                return None;
            }
            step += 1;
            group_index = (group_index + step) & mask;
        }
    }

    /// The index, key and word of each live key.
    pub fn iter_keys(&self) -> impl Iterator<Item = (usize, &K, &AtomicState)> {
        self.groups.iter().enumerate().flat_map(move |(group_index, group)| {
            let mut live = group.load(Acquire) & HIGH_BITS;
            std::iter::from_fn(move || {
                let index = group_index * GROUP_SIZE
                    + std::num::NonZero::new(live)?.trailing_zeros() as usize / 8;
                live &= live - 1;
                // SAFETY: the tag's high bit is set.
                let (key, word) = unsafe { self.get_entry(index) };
                Some((index, key, word))
            })
        })
    }

    pub fn get_word(&self, index: usize) -> &AtomicState {
        &self.slots[index].word
    }

    /// # Panics
    /// If there is another writer.
    #[inline]
    pub fn open_writer(&self) -> SlotWriter<'_, K> {
        // Pairs with the writer's drop.
        assert!(
            self.has_writer.compare_exchange(0, 1, Acquire, Relaxed).is_ok(),
            "a shard has one writer"
        );
        SlotWriter(self)
    }
}

impl<K> Drop for Slots<K> {
    fn drop(&mut self) {
        if std::mem::needs_drop::<K>() || cfg!(atomic_limiter_loom) {
            for (group, slots) in self.groups.iter().zip(self.slots.chunks(GROUP_SIZE)) {
                let tags = group.load(Relaxed).to_le_bytes();
                for (_, slot) in tags.iter().zip(slots).filter(|(tag, _)| **tag != 0) {
                    // SAFETY: the key is initialised, and `&mut self` excludes every reader.
                    slot.key.with_mut(|key| unsafe { (*key).assume_init_drop() });
                }
            }
        }
    }
}

pub struct SlotWriter<'a, K>(&'a Slots<K>);

impl<K> SlotWriter<'_, K> {
    /// `prepare_slot` runs with the slot's index before readers can find the key. The table must
    /// be below its capacity.
    #[inline(always)]
    pub fn insert_key(&mut self, hash: u64, key: K, prepare_slot: impl FnOnce(usize)) {
        let Slots { groups, slots, .. } = self.0;
        let mask = groups.len() - 1;
        let (mut group_index, mut step) = ((hash >> 20) as usize & mask, 0);
        // Relaxed: only the writer stores tags.
        let mut group = groups[group_index].load(Relaxed);
        while group >> 56 != 0 {
            step += 1;
            group_index = (group_index + step) & mask;
            group = groups[group_index].load(Relaxed);
        }
        let byte_index = GROUP_SIZE - group.leading_zeros() as usize / 8;
        let index = group_index * GROUP_SIZE + byte_index;
        prepare_slot(index);
        // SAFETY: the tag is 0, so no reader touches the key, and there is no other writer.
        slots[index].key.with_mut(|slot_key| unsafe { slot_key.write(MaybeUninit::new(key)) });
        groups[group_index].store(group | get_tag(hash) << (8 * byte_index), Release);
    }

    /// Hides a live key from later lookups. It is dropped with the table.
    pub fn remove_key(&mut self, index: usize) {
        let (group, shift) = (&self.0.groups[index / GROUP_SIZE], 8 * (index % GROUP_SIZE));
        let tags = group.load(Relaxed);
        assert!(tags >> shift & 0x80 != 0, "only a live key is removed");
        // Release, so that a reader of this value still sees the group's other keys.
        group.store(tags & !(0xFF << shift) | REMOVED << shift, Release);
    }
}

impl<K> Drop for SlotWriter<'_, K> {
    #[inline]
    fn drop(&mut self) {
        self.0.has_writer.store(0, Release);
    }
}
