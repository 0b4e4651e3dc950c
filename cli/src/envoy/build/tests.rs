use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;

use super::*;

const SHOP: &str = "\
domain: shop
descriptors:
  - key: path
    rate_limit: { unit: minute, requests_per_unit: 1 }
  - key: path
    value: /files/*
    rate_limit: { unit: Minute, requests_per_unit: 2 }
  - key: path
    value: /files/index
    rate_limit: { unit: MINUTE, requests_per_unit: 3 }
  - key: path
    value: /images/*
    share_threshold: true
    rate_limit: { unit: month, requests_per_unit: 4 }
  - key: tenant
    descriptors:
      - key: user
        rate_limit: { unit: second, requests_per_unit: 5 }
  - key: tenant
    value: 0042
    descriptors:
      - key: admin
        value: true
        rate_limit: { unlimited: true }
";

fn build(text: &str) -> anyhow::Result<(Domains, Vec<PolicySpec>)> {
    let config = EnvoyConfig::default();
    let (mut builder, mut domains) = (Builder::new(&config), Domains::default());
    builder.add_file(&mut domains, text)?;
    Ok((domains, builder.policies))
}

/// The limit and key of a descriptor of the shop.
fn find(text: &str, entries: &[(&str, &str)]) -> Option<String> {
    let (domains, policies) = build(text).unwrap();
    let entry = |&(key, value): &(&str, &str)| {
        let mut entry = Entry::default();
        (entry.key, entry.value) = (key.into(), value.into());
        entry
    };
    let entries: Vec<_> = entries.iter().map(entry).collect();
    let (limit, key) = domains.find("shop", &entries)?;
    let spec = policies
        .iter()
        .find(|spec| Some(&spec.name) == limit.policy.as_ref());
    Some(spec.map_or("unlimited".into(), |spec| format!("{} {key}", spec.limit)))
}

#[test]
fn an_exact_value_goes_before_a_wildcard_and_that_before_the_key_alone() {
    let path = |value| find(SHOP, &[("path", value)]).unwrap();
    assert_eq!(path("/files/index"), "3/min *");
    assert_eq!(path("/files/a"), "2/min /files/a");
    assert_eq!(path("/other"), "1/min /other");
}

#[test]
fn a_shared_threshold_counts_every_match_together() {
    assert_eq!(find(SHOP, &[("path", "/images/a")]).unwrap(), "4/30day *");
}

#[test]
fn a_limit_applies_only_at_its_own_depth() {
    let (tenant, user) = (("tenant", "t"), ("user", "u"));
    assert_eq!(find(SHOP, &[tenant, user]).unwrap(), "5/s t|u");
    assert_eq!(find(SHOP, &[tenant]), None);
    assert_eq!(find(SHOP, &[tenant, user, user]), None);
    assert_eq!(find(SHOP, &[("path", "/"), user]), None);
    assert_eq!(find(SHOP, &[]), None);
}

#[test]
fn a_matched_value_is_never_gone_back_on() {
    assert_eq!(find(SHOP, &[("tenant", "0042"), ("user", "u")]), None);
}

#[test]
fn values_that_look_like_numbers_or_booleans_keep_their_spelling() {
    let entries = [("tenant", "0042"), ("admin", "true")];
    assert_eq!(find(SHOP, &entries).unwrap(), "unlimited");
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let windows = format!("\u{feff}{}", SHOP.replace('\n', "\r\n"));
    assert_eq!(build(&windows).unwrap().1, build(SHOP).unwrap().1);
}

#[test]
fn one_anchored_limit_serves_many_descriptors() {
    let mut text = "domain: shop\ndescriptors:\n".to_owned();
    text += "  - { key: user, rate_limit: &usual { unit: hour, requests_per_unit: 7 } }\n";
    text.extend(
        (0..500).map(|n| format!("  - {{ key: user, value: u{n}, rate_limit: *usual }}\n")),
    );
    assert_eq!(find(&text, &[("user", "u499")]).unwrap(), "7/h *");
}

#[test]
fn policy_names_are_distinct_and_show_no_values() {
    let (_, policies) = build(SHOP).unwrap();
    let names: HashSet<_> = policies.iter().map(|spec| spec.name.as_str()).collect();
    assert_eq!(names.len(), 5);
    assert!(names.contains("shop.path") && names.contains("shop.tenant.user"));
    assert!(
        names.iter().all(|name| !name.contains("files")),
        "{names:?}"
    );
}

#[test]
fn a_setting_for_statistics_changes_no_limit_and_is_named_once() {
    let asked = "  - key: path\n    detailed_metric: true\n    value_to_metric: false\n";
    let text = SHOP.replace("  - key: path\n", asked);
    let config = EnvoyConfig::default();
    let mut builder = Builder::new(&config);
    builder.add_file(&mut Domains::default(), &text).unwrap();
    assert_eq!(builder.policies, build(SHOP).unwrap().1);
    assert_eq!(builder.ignored, [("detailed_metric", 4)].into());
}

#[test]
fn a_fault_names_its_line_and_key() {
    for (last_line, named) in [
        ("    quota_mode: true", "quota_mode"),
        ("    metadata: { tier: gold }", "metadata"),
        ("    shadow: true", "shadow"),
        (
            "    rate_limit: { unit: fortnight, requests_per_unit: 1 }",
            "fortnight",
        ),
        ("    rate_limit: { requests_per_unit: 1 }", "unit"),
        (
            "    rate_limit: { unlimited: true, unit: second }",
            "unlimited",
        ),
        (
            "    rate_limit: { unlimited: true, name: a, replaces: [name: a] }",
            "replaces",
        ),
        ("  - { key: b, share_threshold: true }", "share_threshold"),
        ("  - key: a", "earlier descriptor"),
    ] {
        let text = format!("domain: shop\ndescriptors:\n  - key: a\n{last_line}\n");
        let error = format!("{:#}", build(&text).err().expect(last_line));
        assert!(error.contains("line 4") && error.contains(named), "{error}");
    }
}
