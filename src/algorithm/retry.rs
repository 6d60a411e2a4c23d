//! The compare-and-swap loop that decides a request on a word, wherever that word is stored.

use super::block::{Block, UNTIMED_BACKOFF};
use super::{Algorithm, Decision, Request, Times};
use crate::state::{AtomicState, UpdateError, back_off};

/// The spin hints of a backoff, unless the winner's next grants are untimed.
const TIMED_BACKOFF: u32 = 36;

/// One limit's algorithm, with what it decides on.
pub struct DecisionState<'a, A: Algorithm> {
    pub algorithm: &'a A,
    pub word: &'a AtomicState,
    pub state: &'a A::State,
    pub block: Option<Block<'a>>,
}

impl<A: Algorithm> DecisionState<'_, A> {
    /// Decides `request`, retrying after conflicts.
    ///
    /// The loser of a race backs off, and retries with a timestamp from before its load. That leaves a
    /// rival almost no time to come between its load and its swap, and is safe for a grant that is due at
    /// once, since the timestamp lies within the call. Only a later one can justify a refusal or a wait.
    ///
    /// Inside a block, the wait may exceed `max_wait` by as long as untimed grants may be overcharged.
    /// The caller waits that out, so that they cause no refusal.
    #[inline(always)]
    pub fn reserve_with_retries(
        self,
        request: &Request,
        mut ledger: Option<&mut A::Ledger>,
        time: impl Fn() -> u64,
    ) -> Result<Decision, UpdateError> {
        let Self { algorithm, word, state, block } = self;
        let next_block =
            block.filter(|block| request.opens_blocks && block.gcra.opens_block(request.permits));
        let (mut had_conflict, mut has_backed_off, mut started_at) =
            (request.had_conflict, false, None);
        loop {
            if had_conflict && !core::mem::replace(&mut has_backed_off, true) {
                back_off(if next_block.is_some() { UNTIMED_BACKOFF } else { TIMED_BACKOFF });
            }
            let reads_early =
                core::mem::take(&mut had_conflict) && algorithm.allows_early_timestamp();
            let early_timestamp = (reads_early && request.as_of.is_none()).then(&time);
            let mut observed = word.load_state()?;
            let loaded = observed.get_value();
            let open_block = block.filter(|block| block.get_used_length(loaded).is_some());
            let early_timestamp = early_timestamp.filter(|_| open_block.is_none());
            let now = early_timestamp.unwrap_or_else(|| request.get_time(&time));
            let mut max_wait = if early_timestamp.is_some() { 0 } else { request.max_wait };
            if let Some(block) = open_block {
                let charged = block
                    .add_untimed_charge(loaded, if request.as_of.is_some() { time() } else { now });
                observed.assume_value(charged);
                max_wait = max_wait.saturating_add(block.gcra.get_added_time(loaded, charged, now));
            }
            let times = Times { started_at: *started_at.get_or_insert(now), now };
            let attempt = Request { max_wait, ..*request };
            match algorithm.try_reserve(state, &mut observed, times, attempt, ledger.as_deref_mut())
            {
                Ok(Err(_)) if early_timestamp.is_some() => {}
                Err(UpdateError::Conflict) => had_conflict = true,
                result => {
                    if let (Ok(Ok(_)), Some(block)) = (&result, next_block) {
                        block.open_next(observed.get_value(), request.permits, now);
                    }
                    return result;
                }
            }
        }
    }
}
