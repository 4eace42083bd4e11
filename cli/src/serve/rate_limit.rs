//! Limits the log lines of each call site and application, so that a flood from one hides no other.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use tracing::Event;
use tracing::callsite::Identifier;
use tracing::field::Field;

/// The lines that one call site logs in a period for one application.
const MAX_LINES_PER_APP: u64 = 20;
/// After a call site has logged this many lines in a period, it logs only the first of each application.
const MAX_LINES_PER_SITE: u64 = 200;
/// Further applications of a call site share the limit of the lines that name none. A peer can invent ids.
const MAX_APPS_PER_SITE: usize = 256;

/// The counts of one period.
#[derive(Default)]
pub(super) struct RateLimit {
    sites: HashMap<Identifier, SiteCounts>,
    /// By application.
    suppressed_lines: BTreeMap<Option<String>, u64>,
}

#[derive(Default)]
struct SiteCounts {
    logged_lines: u64,
    /// The logged lines of each application.
    apps: HashMap<Option<String>, u64>,
}

impl RateLimit {
    /// Counts a line of the call site `site` about `app`, and returns whether to log it.
    pub(super) fn admit_line(&mut self, site: Identifier, app: Option<String>) -> bool {
        let site = self.sites.entry(site).or_default();
        let is_tracked = site.apps.len() < MAX_APPS_PER_SITE || site.apps.contains_key(&app);
        let app = app.filter(|_| is_tracked);
        let line_count = site.apps.entry(app.clone()).or_default();
        let limit = if site.logged_lines < MAX_LINES_PER_SITE { MAX_LINES_PER_APP } else { 1 };
        if *line_count >= limit {
            self.count_suppressed_line(app);
            return false;
        }
        *line_count += 1;
        site.logged_lines += 1;
        true
    }

    pub(super) fn count_suppressed_line(&mut self, app: Option<String>) {
        *self.suppressed_lines.entry(app).or_default() += 1;
    }

    /// Returns the number of suppressed lines of each application that has any.
    pub(super) fn into_suppressed_lines(self) -> BTreeMap<Option<String>, u64> {
        self.suppressed_lines
    }
}

/// Returns the text of the field `app` of `event`.
pub(super) fn get_app(event: &Event<'_>) -> Option<String> {
    let mut app = None;
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        if field.name() == "app" {
            app = Some(format!("{value:?}"));
        }
    });
    app
}
