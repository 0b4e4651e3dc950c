//! The checker against brute force, and against limiters that are wrong on purpose.

use std::time::Duration;

use driftgate_sim::check::{Charge, Checker, Kind, Outcome, Report, Request, Rule, Term};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Ten a second, with an overshoot of one.
fn ten(kind: Kind) -> Rule {
    Rule::new("api", kind, 10, ms(1000), 10, 1.0)
}

/// Judges admissions on one key, given as `(sent, replied, cost)` in milliseconds.
fn judge(rule: Rule, admissions: &[(u64, u64, u64)]) -> Report {
    let mut checker = Checker::new(Duration::ZERO);
    let rule = checker.add_rule(rule);
    for &(sent, replied, cost) in admissions {
        let key = "k";
        checker.record(
            &Request::new(ms(sent), &[Charge { rule, key, cost }]),
            Outcome::between(ms(sent), ms(replied), true),
        );
    }
    checker.finish()
}

#[test]
fn the_bound_itself_passes_and_one_token_more_fails() {
    use Kind::*;
    for kind in [Bucket, FixedWindow, SlidingWindow, Concurrency] {
        assert!(judge(ten(kind), &[(5, 5, 11)]).within_bound(), "{kind:?}");
        let report = judge(ten(kind), &[(5, 5, 11), (6, 6, 1)]);
        assert!(!report.within_bound(), "{kind:?}");
    }
}

#[test]
fn a_token_taken_one_nanosecond_early_is_caught_at_five_a_year() {
    let year = Duration::from_secs(365 * 86_400);
    for (time, fine) in [
        (year / 5, true),
        (year / 5 - Duration::from_nanos(1), false),
    ] {
        let mut checker = Checker::new(Duration::ZERO);
        let rule = checker.add_rule(Rule::new("slow", Kind::Bucket, 5, year, 5, 0.0));
        for (time, cost) in [(Duration::ZERO, 5), (time, 1)] {
            let charges = [Charge {
                rule,
                key: "k",
                cost,
            }];
            let central = checker.record(&Request::new(time, &charges), Outcome::at(time, true));
            assert_eq!(central, fine || cost == 5);
        }
        assert_eq!(checker.finish().within_bound(), fine);
    }
}

#[test]
fn two_bursts_around_a_boundary_fit_fixed_windows_but_not_a_sliding_one() {
    let bursts = [(999, 999, 10), (1000, 1000, 10)];
    assert!(judge(ten(Kind::FixedWindow), &bursts).within_bound());
    assert_eq!(judge(ten(Kind::SlidingWindow), &bursts).overshoot(), 1.0);
    let apart = [(999, 999, 10), (1999, 1999, 10)];
    assert!(judge(ten(Kind::SlidingWindow), &apart).within_bound());
}

#[test]
fn fixed_windows_follow_the_deciding_nodes_numbering() {
    let mut checker = Checker::new(Duration::ZERO);
    let rule = checker.add_rule(ten(Kind::FixedWindow));
    for (time, wall) in [(100, 5100), (2100, 7100), (5200, 5200)] {
        let charges = [Charge {
            rule,
            key: "k",
            cost: 10,
        }];
        let outcome = Outcome {
            wall: Some(ms(wall)),
            ..Outcome::at(ms(time), true)
        };
        checker.record(&Request::new(ms(time), &charges), outcome);
    }
    let breach = checker.finish().rules[0].breach.clone().unwrap();
    assert_eq!((breach.from, breach.until, breach.excess), (0.1, 5.2, 9.0));
}

#[test]
fn a_released_permit_is_no_longer_in_flight() {
    for (hold, fine) in [(100, true), (101, false)] {
        let mut checker = Checker::new(Duration::ZERO);
        let rule = checker.add_rule(ten(Kind::Concurrency));
        for time in [ms(0), ms(100)] {
            let charges = &[Charge {
                rule,
                key: "k",
                cost: 10,
            }];
            let request = Request {
                time,
                charges,
                hold: ms(hold),
            };
            checker.record(&request, Outcome::at(time, true));
        }
        let report = checker.finish();
        assert_eq!(report.within_bound(), fine);
        assert_eq!(report.admitted_unlike_central, u64::from(!fine));
    }
}

#[test]
fn a_term_excuses_only_the_intervals_that_it_touches() {
    let mut rule = ten(Kind::Bucket);
    rule.terms.push(Term {
        cause: "a restart".into(),
        from: ms(5000),
        until: ms(6000),
        tokens: 3.0,
        rate: 0.0,
    });
    for (time, fine) in [(4999, false), (5000, true), (6000, true), (6001, false)] {
        let report = judge(rule.clone(), &[(time, time, 14)]);
        assert_eq!(report.within_bound(), fine, "at {time} ms");
    }
}

#[test]
fn the_central_limiter_charges_all_limits_or_none() {
    let mut checker = Checker::new(Duration::ZERO);
    let user = checker.add_rule(Rule::new("user", Kind::Bucket, 5, ms(1000), 5, 0.0));
    let tenant = checker.add_rule(ten(Kind::SlidingWindow));
    for key in ["ann"; 20].into_iter().chain(["bob"; 3]).chain(["cy"; 3]) {
        let charges = [
            Charge {
                rule: tenant,
                key: "t",
                cost: 1,
            },
            Charge {
                rule: user,
                key,
                cost: 1,
            },
        ];
        checker.record(
            &Request::new(ms(0), &charges),
            Outcome::at(ms(0), key == "bob"),
        );
    }
    let report = checker.finish();
    assert_eq!((report.requests.central, report.requests.admitted), (10, 3));
    assert_eq!(report.shortfall(), 0.7);
    assert_eq!(report.refused_unlike_central, 7);
    let refused: Vec<_> = report.refused_most.iter().map(|c| &*c.key).collect();
    assert_eq!(refused, ["t", "ann", "cy"]);
}

#[test]
fn one_off_keys_are_forgotten_and_an_exhausted_one_is_not() {
    let mut checker = Checker::new(Duration::ZERO);
    let fast = checker.add_rule(ten(Kind::Bucket));
    let slow = checker.add_rule(Rule::new("slow", Kind::Bucket, 1, ms(1 << 30), 1, 0.0));
    let admit = |checker: &mut Checker, rule, key: &str, time| {
        let charges = [Charge { rule, key, cost: 1 }];
        checker.record(
            &Request::new(ms(time), &charges),
            Outcome::at(ms(time), true),
        );
    };
    admit(&mut checker, slow, "k", 0);
    for i in 0..200_000 {
        admit(&mut checker, fast, &i.to_string(), i);
    }
    admit(&mut checker, slow, "k", 200_000);
    assert!(checker.keys_held() < 70_000);
    assert!(checker.finish().rules[1].breach.is_some());
}

#[test]
fn the_worst_interval_is_the_one_that_brute_force_finds() {
    for seed in 0..400 {
        let mut rng = Pcg64Mcg::seed_from_u64(seed);
        let (mut sent, spread) = (0, [1, 50, 3000][seed as usize % 3]);
        let admissions: Vec<_> = (0..60)
            .map(|_| {
                sent += rng.random_range(0..4) * rng.random_range(0..250);
                (
                    sent,
                    sent + rng.random_range(0..spread),
                    rng.random_range(1..7),
                )
            })
            .collect();
        let from = rng.random_range(0..sent);
        let until = from + rng.random_range(0..3000);
        let term = Term {
            cause: String::new(),
            from: ms(from),
            until: ms(until),
            tokens: 2.0,
            rate: 0.5,
        };

        let (mut worst, mut breach, mut window) = (0.0_f64, 0.0_f64, 0.0_f64);
        for &(a, ..) in &admissions {
            for &(_, b, _) in admissions.iter().filter(|other| other.1 >= a) {
                let inside = admissions.iter().filter(|x| x.0 >= a && x.1 <= b);
                let spent = inside.map(|x| x.2).sum::<u64>() as f64;
                let excess = spent - (b - a) as f64 / 100.0 - 10.0;
                let overlap = b.min(until).checked_sub(a.max(from));
                worst = worst.max(excess);
                breach = breach.max(excess - 1.0 - overlap.map_or(0.0, |t| 2.0 + t as f64 / 200.0));
                if b - a < 1000 {
                    window = window.max(spent - 10.0);
                }
            }
        }

        let report = judge(
            Rule {
                terms: vec![term],
                ..ten(Kind::Bucket)
            },
            &admissions,
        );
        let found = report.rules[0]
            .breach
            .as_ref()
            .map_or(0.0, |peak| peak.excess);
        assert!(
            (report.overshoot() * 10.0 - worst).abs() < 1e-9,
            "seed {seed}"
        );
        assert!((found - breach).abs() < 1e-9, "seed {seed}");
        let report = judge(ten(Kind::SlidingWindow), &admissions);
        assert!(
            (report.overshoot() * 10.0 - window).abs() < 1e-9,
            "seed {seed}"
        );
    }
}
