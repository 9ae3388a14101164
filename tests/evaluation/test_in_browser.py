import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.reporting import synthesize_evaluation
from dsanet_mmdet.evaluation.advice import Run
from dsanet_mmdet.evaluation.report import render_report

BROWSER = next(filter(None, map(shutil.which, ('chromium', 'chromium-browser', 'google-chrome'))), None)
NAME = '<img src=x onerror="document.title=1"> ' + 'long' * 30


@pytest.mark.skipif(not BROWSER, reason='needs Chromium or Chrome')
def test_a_report_of_80_classes_fits_any_screen_and_fetches_nothing(scenes, tmp_path):
    evaluation = synthesize_evaluation(sorted((scenes / 'val2017').iterdir()), images=200, detections=20)
    evaluation = replace(evaluation, classes=(NAME, *evaluation.classes[1:]))
    history, run = {'loss': {1: 2.0, 2: 1.0}, 'val_loss': {2: 1.5}}, Run(NAME, NAME, ('--epochs', 1), (64, 64))
    (path := tmp_path / 'report.html').write_text(render_report(NAME, {}, history, evaluation, run), encoding='utf-8')
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=['--disable-background-networking']).new_page()
        requests, complaints = [], []
        page.on('request', lambda request: requests.append(request.url))
        page.on('console', lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith('data:')] == [path.as_uri()]
        assert not complaints
        assert page.title() == page.inner_text('#classes tbody th') == NAME
        assert 'of the 1,400 objects' in page.inner_text('#summary')
        assert [page.locator(rows).count() for rows in ('#advice li', '#classes tbody tr', '#matrix tbody tr')] == [
            3,
            80,
            14,
        ]
        assert page.evaluate('document.images.length > 30 && [...document.images].every(one => one.naturalWidth)')
        for width in (1280, 360):
            page.set_viewport_size({'width': width, 'height': 800})
            assert page.evaluate('document.documentElement.scrollWidth') == width
        page.click('#Cls summary')
        assert not page.locator('#Cls img').first.is_visible()
