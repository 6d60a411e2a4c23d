//! Every rule's patterns, with their methods and exclusions.

use std::borrow::Cow;

use ::http::Method;
use smallvec::SmallVec;

use super::pattern::{Matches, Pattern, Patterns};
use super::variants::{Variant, collect_variants, is_plain};
use crate::rate::text::get_excerpt;

/// Anything else is taken for a typing error, which would leave a route unlimited.
const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT TRACE QUERY PURGE \
    PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT SEARCH";

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    /// The rule with this index applies.
    Include(usize),
    Exclude(usize),
    Exempt,
}

pub struct Route {
    effect: Effect,
    /// Empty for all.
    methods: Vec<Method>,
    pattern: Pattern,
    is_directory: bool,
}

/// A rule's pattern that matches a variant of the path.
#[derive(Clone, Copy)]
pub struct RouteMatch<'a> {
    pub rule_index: usize,
    route: &'a Route,
    path: &'a str,
    is_decoded: bool,
}

pub type RouteMatches<'a> = SmallVec<[RouteMatch<'a>; 4]>;

pub struct Routes {
    routes: Vec<Route>,
    /// `None` if every route matches every path.
    patterns: Option<Patterns>,
}

/// A path's variants are over their budget.
pub struct PathTooLong;

pub fn parse_methods<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<Vec<Method>, String> {
    let parse = |name: &str| {
        let known = METHODS.split(' ').find(|known| known.eq_ignore_ascii_case(name.trim()));
        known
            .and_then(|known| known.parse().ok())
            .ok_or_else(|| format!("the method {:?} is none of {METHODS}", get_excerpt(name)))
    };
    let mut methods: Vec<Method> = names.into_iter().map(parse).collect::<Result<_, _>>()?;
    if methods.contains(&Method::GET) {
        // Routers serve HEAD from the GET handler.
        methods.push(Method::HEAD);
    }
    if methods.is_empty() {
        Err("methods is empty; leave it out to mean all".into())
    } else {
        Ok(methods)
    }
}

/// The methods that precede a pattern, if any do, and the pattern.
pub fn split_route(text: &str) -> (Option<&str>, &str) {
    let (start, path) = text.split_at(text.find('/').unwrap_or(0));
    let has_methods = start.ends_with(char::is_whitespace)
        && start.contains(|symbol: char| symbol.is_ascii_alphabetic())
        && start.bytes().all(|byte| byte.is_ascii_alphabetic() || b",| \t".contains(&byte));
    if has_methods { (Some(start.trim()), path) } else { (None, text) }
}

/// A pattern needs no leading slash, but one that starts as a method would then match nothing.
fn check_missing_slash(path: &str) -> Result<(), String> {
    let (word, rest) =
        path.split_at(path.find(|symbol: char| !symbol.is_ascii_alphabetic()).unwrap_or(0));
    let is_method = |known: &str| match rest.chars().next() {
        Some('/') => known == word,
        Some(' ' | '\t' | ':' | ',' | '|') => known.eq_ignore_ascii_case(word),
        _ => false,
    };
    match METHODS.split(' ').any(is_method) {
        true => {
            Err("write a method, a space and a path with its leading slash, as in \"POST /login\""
                .into())
        }
        false => Ok(()),
    }
}

impl Route {
    pub fn parse_route(text: &str, effect: Effect) -> Result<Self, String> {
        let (methods, path) = split_route(text);
        check_missing_slash(path.trim())?;
        let parse_names = |names: &str| {
            parse_methods(names.split([',', '|', ' ', '\t']).filter(|name| !name.is_empty()))
        };
        Ok(Self {
            effect,
            methods: methods.map(parse_names).transpose()?.unwrap_or_default(),
            pattern: Pattern::parse_pattern(path)?,
            is_directory: path.trim().ends_with('/'),
        })
    }

    /// Whether it has the capture, which must then be one that can be read.
    pub fn check_capture(&self, name: &str) -> Result<bool, String> {
        let capture = self.pattern.captures.iter().find(|capture| capture.name == name);
        capture.map_or(Ok(false), |capture| capture.check_location().map(|()| true))
    }

    pub fn get_methods(&self) -> &[Method] {
        &self.methods
    }
}

impl<'a> RouteMatch<'a> {
    pub fn find_capture(&self, name: &str) -> Option<Cow<'a, [u8]>> {
        let capture = self.route.pattern.captures.iter().find(|capture| capture.name == name)?;
        capture.find_value(self.path, self.is_decoded)
    }
}

impl Routes {
    /// The rules' routes must be in the order of the rules.
    pub fn new(routes: Vec<Route>) -> Result<Self, String> {
        let list_patterns = |(route, number): (&Route, u32)| {
            // A rule gets the final slash from the path's variants, but an exception needs every variant.
            let needs_slash = route.is_directory && !matches!(route.effect, Effect::Include(_));
            let slashed = needs_slash.then(|| route.pattern.clone().with_final_slash());
            [route.pattern.to_decoded(), route.pattern.clone()]
                .into_iter()
                .chain(slashed)
                .map(move |pattern| (pattern, number))
        };
        let has_patterns = routes.iter().any(|route| !route.pattern.matches_everything());
        let patterns = has_patterns
            .then(|| Patterns::new(routes.iter().zip(0..).flat_map(list_patterns)))
            .transpose()?;
        Ok(Self { routes, patterns })
    }

    /// Whether there is one route, and every request takes it.
    pub fn is_trivial(&self) -> bool {
        self.patterns.is_none() && matches!(&self.routes[..], [route] if route.methods.is_empty())
    }

    /// Finds the rules that any variant of the path is subject to, in their order, unless every variant is
    /// exempt. `variants` holds the paths that the matches refer to.
    #[inline]
    pub fn find_matches<'a>(
        &'a self,
        method: &Method,
        get_path: impl FnOnce() -> &'a str,
        variants: &'a mut Vec<Variant>,
        matches: &mut RouteMatches<'a>,
    ) -> Result<(), PathTooLong> {
        let is_exempt = match &self.patterns {
            None => select_routes(self.routes.iter(), method, ("/", false), matches),
            Some(patterns) => {
                let path = get_path();
                if is_plain(path) {
                    self.match_variant(patterns, method, (path, false), matches)
                } else {
                    *variants = collect_variants(path).ok_or(PathTooLong)?;
                    let is_exempt = |variant: &'a Variant| {
                        self.match_variant(
                            patterns,
                            method,
                            (&variant.path, variant.is_decoded),
                            matches,
                        )
                    };
                    variants.iter().map(is_exempt).filter(|is_exempt| !is_exempt).count() == 0
                }
            }
        };
        if is_exempt {
            matches.clear();
        } else if !matches.is_sorted_by_key(|matched| matched.rule_index) {
            matches.sort_by_key(|matched| matched.rule_index);
        }
        Ok(())
    }

    fn match_variant<'a>(
        &'a self,
        patterns: &Patterns,
        method: &Method,
        (path, is_decoded): (&'a str, bool),
        matches: &mut RouteMatches<'a>,
    ) -> bool {
        let mut numbers = Matches::new();
        patterns.find_matches(path, &mut numbers);
        select_routes(
            numbers.iter().map(|number| &self.routes[*number as usize]),
            method,
            (path, is_decoded),
            matches,
        )
    }
}

/// Adds the rules of the routes that a variant of the path takes. Returns whether the variant is exempt.
#[inline(always)]
fn select_routes<'a>(
    routes: impl Iterator<Item = &'a Route> + Clone,
    method: &Method,
    (path, is_decoded): (&'a str, bool),
    matches: &mut RouteMatches<'a>,
) -> bool {
    let routes = routes.filter(|route| route.methods.is_empty() || route.methods.contains(method));
    let (mut is_exempt, mut has_exclusion, start) = (false, false, matches.len());
    for route in routes.clone() {
        match route.effect {
            Effect::Include(rule_index) => {
                matches.push(RouteMatch { rule_index, route, path, is_decoded })
            }
            Effect::Exclude(_) => has_exclusion = true,
            Effect::Exempt => is_exempt = true,
        }
    }
    if has_exclusion {
        crate::sync::run_cold(|| {
            let is_included = |matched: &RouteMatch| {
                routes.clone().all(|route| route.effect != Effect::Exclude(matched.rule_index))
            };
            let included: RouteMatches = matches.drain(start..).filter(is_included).collect();
            matches.extend(included);
        });
    }
    is_exempt
}
