//! The report, as text and in a real browser.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use driftgate_sim::compare::compare;
use driftgate_sim::report::Report;
use driftgate_sim::{Scenario, Simulation};

const HOSTILE: &str = r#"
duration = "10s"
region = [{ name = "us", nodes = 2 }, { name = "</svg><img src=x>", nodes = 1 }]
policy = [{ name = "<script>alert(1)</script>", limit = "100/s" }]
traffic = [{ rate = "300/s", key = "sk-live-secret" }]
fault = [{ kind = "partition", nodes = ["</svg><img src=x>"], at = "2s", until = "4s" }]
"#;

/// The page and the picture.
fn render(scenario: &str) -> (String, String) {
    let scenario = Scenario::parse(scenario).unwrap();
    let simulation = Simulation::new(&scenario).unwrap();
    let summary = simulation.run();
    let comparison = compare(&scenario, &summary).unwrap();
    let report = Report {
        title: "<b>mine</b>",
        simulation: &simulation,
        summary: &summary,
        comparison: &comparison,
    };
    (report.page(), report.picture())
}

#[test]
fn names_stay_text_and_keys_stay_out() {
    let (page, picture) = render(HOSTILE);
    for text in [&page, &picture] {
        assert!(text.contains("&lt;script&gt;alert(1)"));
        for unwanted in ["<script", "<img", "<b>", "sk-live", "href", "url("] {
            assert!(!text.contains(unwanted), "{unwanted}");
        }
    }
    assert_eq!(render(HOSTILE), (page, picture));
}

#[test]
fn the_tokens_in_use_reach_the_overshoot_of_a_long_split() {
    let summary = Simulation::new(&Scenario::open("partition").unwrap())
        .unwrap()
        .run();
    let most = summary
        .series
        .samples
        .iter()
        .map(|sample| sample.in_use)
        .fold(0.0, f64::max);
    let excess = summary.measures.rules[0].worst.as_ref().unwrap().excess;
    assert!(
        excess > 100.0 && most > excess,
        "{most} in use, {excess} too many"
    );
}

#[test]
fn runs_with_nothing_to_draw_still_give_numbers() {
    for (duration, policy, traffic) in [
        ("1s", "limit = '1/s'", ""),
        ("0s", "limit = '1/s'", ""),
        ("1s", "limit = '0/s'", "{ rate = '5/s' }"),
        (
            "1s",
            "limit = '1/s', exempt = ['a']",
            "{ rate = '5/s', key = 'a' }",
        ),
        (
            "1s",
            "limit = '2', algorithm = 'concurrency'",
            "{ rate = '5/s', hold = '1s' }",
        ),
    ] {
        let (page, _) = render(&format!(
            "duration = '{duration}'\nregion = [{{ name = 'us', nodes = 1 }}]\npolicy = [{{ name = 'api', {policy} }}]\ntraffic = [{traffic}]"
        ));
        assert!(
            page.contains("Within the bound") && !page.contains("NaN") && !page.contains("inf "),
            "{policy}"
        );
    }
}

#[test]
#[ignore = "needs chromium"]
fn a_browser_finds_every_chart_and_fault_and_nothing_to_run() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("report.html");
    std::fs::write(&file, render(HOSTILE).0).unwrap();
    let is_root = file.metadata().unwrap().uid() == 0;
    let browser = Command::new("chromium")
        .args([
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
        ])
        .args([
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--enable-logging=stderr",
            "--dump-dom",
        ])
        .args(is_root.then_some("--no-sandbox"))
        .arg(format!(
            "--user-data-dir={}",
            directory.path().join("profile").display()
        ))
        .arg(&file)
        .output()
        .expect("chromium is on PATH");
    let (dom, log) = (
        String::from_utf8_lossy(&browser.stdout),
        String::from_utf8_lossy(&browser.stderr),
    );

    assert_eq!(dom.matches("<figure><svg").count(), 5, "{log}");
    assert_eq!(dom.matches("<title>partition &lt;/svg&gt;").count(), 5);
    for text in [
        "Admitted against the limit",
        "Admitted against the bound",
        "Drift",
        "Waits",
        "Chatter",
        "even split (model)",
    ] {
        assert!(dom.contains(&format!(">{text}<")), "{text}");
    }
    // The browser reports a malformed path, and anything that the page tried to load, here.
    assert!(!log.contains("CONSOLE"), "{log}");
}
