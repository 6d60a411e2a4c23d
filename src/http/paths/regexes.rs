//! Regular expressions for one segment of a path, matched in time that does not grow with their number.

use std::error::Error;

use regex_automata::hybrid::dfa::{Cache, DFA, OverlappingState};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::pool::Pool;
use regex_automata::{Anchored, Input, MatchKind};

/// The most memory that one expression may take once compiled.
const MAX_REGEX_BYTES: usize = 10 << 20;

pub struct Regexes {
    dfa: DFA,
    caches: Pool<Cache, Box<dyn Fn() -> Cache + Send + Sync>>,
}

impl Regexes {
    pub fn new(sources: &[impl AsRef<str>]) -> Result<Self, String> {
        let nfa = thompson::Config::new()
            .which_captures(WhichCaptures::None)
            .nfa_size_limit(Some(MAX_REGEX_BYTES.saturating_mul(sources.len())));
        let nfa = thompson::Compiler::new()
            .configure(nfa)
            .build_many(sources)
            .map_err(|error| error.source().unwrap_or(&error).to_string())?;
        if nfa.look_set_any().contains_word_unicode() {
            return Err(r"write a word boundary in its ASCII form, as in (?-u:\b)".into());
        }
        let dfa = DFA::builder()
            .configure(DFA::config().match_kind(MatchKind::All).skip_cache_capacity_check(true))
            .build_from_nfa(nfa)
            .map_err(|error| error.to_string())?;
        let for_caches = dfa.clone();
        Ok(Self { dfa, caches: Pool::new(Box::new(move || for_caches.create_cache())) })
    }

    /// Reports the index of each expression that matches from the start of `segment`.
    pub fn for_each_match(&self, segment: &str, mut report: impl FnMut(usize)) {
        let input = Input::new(segment).anchored(Anchored::Yes);
        let (mut cache, mut state) = (self.caches.get(), OverlappingState::start());
        loop {
            self.dfa
                .try_search_overlapping_fwd(&mut cache, &input, &mut state)
                .expect("the automaton is not set up to quit or give up");
            let Some(found) = state.get_match() else { return };
            report(found.pattern().as_usize());
        }
    }
}
