"""The Python names that the docs of release 0.1.0 show. Programs that follow those docs must keep working."""

import inspect
import pkgutil

import pytest

# Each name maps to the parameters that the docs show.
PARAMETERS_BY_NAME = {
    "kbgate:Classifier.load": "folder kb providers device threads",
    "kbgate:Classifier.predict": "text language task",
    "kbgate:Classifier.predict_many": "texts language task",
    "kbgate:Classifier.predict_tasks": "texts language",
    "kbgate:Classifier.explain": "text language task",
    "kbgate:Classifier.refreshed": "",
    "kbgate:Classifier.with_linker": "linker",
    "kbgate:Fact": "name type aliases",
    "kbgate:JointSettings": "",
    "kbgate:KbgateError": "",
    "kbgate:KnowledgeBase.open": "create",
    "kbgate:KnowledgeBase.change": "",
    "kbgate:KnowledgeBase.at": "",
    **{f"kbgate:KnowledgeBase.{name}": "" for name in ("lookup", "stats", "sources", "log", "diff")},
    "kbgate:Linker": "kb providers",
    "kbgate:Linker.link": "text",
    "kbgate:Linker.link_many": "texts",
    "kbgate:Linker.link_batch": "texts",
    "kbgate:Linker.with_names": "facts",
    "kbgate:Linker.refreshed": "",
    "kbgate:Linker.pending": "change",
    "kbgate:Live.reload": "",
    "kbgate:Mention": "start end text types domains score entities sources",
    "kbgate:Prediction": "label score abstain truncated",
    "kbgate:Settings": "",
    "kbgate:TypeVectorizer": "vocabulary",
    "kbgate:TypeVectorizer.fit": "",
    "kbgate:TypeVectorizer.transform": "",
    "kbgate:highlight": "text",
    "kbgate.progress": "",
    "kbgate.files.columns:TableOptions": "sheet text_column label_column",
    "kbgate.files.corpus:read_corpus": "",
    "kbgate.kb.facts:Redirect": "",
    **{
        f"kbgate.kb.store:Change.{name}": ""
        for name in ("add", "remove", "block", "unblock", "drop_source", "set_folding", "roll_back")
    },
    "kbgate.kb.store:Change.replace_redirects": "",
    "kbgate.kb.store:Change.replace_source": "origin",
    "kbgate.kb_sources.base:Source.read": "",
    "kbgate.kb_sources.documents:FileSource.parse": "path",
    "kbgate.pipelines.annotation.job:annotate": "input output kb model workers overwrite options",
    "kbgate.pipelines.audit:audit": "examples linker",
    "kbgate.pipelines.building:BuildOptions": "dry_run guard",
    "kbgate.pipelines.building:build": "manifest kb",
    "kbgate.pipelines.building:refresh": "kb",
    "kbgate.pipelines.changes:guarded_change": "kb description",
    "kbgate.pipelines.changes:roll_back_keeping_guard": "change",
    "kbgate.pipelines.changes:set_guard": "kb guard",
    "kbgate.pipelines.checking:check": "files dev kb options",
    "kbgate.pipelines.compare:Side": "version",
    "kbgate.pipelines.compare:compare": "file old new options",
    "kbgate.pipelines.demo:run_demo": "folder settings",
    "kbgate.pipelines.evaluate:evaluate": "model file kb report options",
    "kbgate.pipelines.exporting:export_names": "kb output",
    "kbgate.pipelines.exporting:snapshot": "kb output",
    "kbgate.pipelines.guard:Guard": "",
    "kbgate.pipelines.guard:GuardError": "",
    "kbgate.pipelines.importing:import_names": "file kb options guard",
    "kbgate.pipelines.importing:import_redirects": "file kb options guard",
    "kbgate.pipelines.opening:open_linker": "kb cnprobase",
    "kbgate.pipelines.predict:predict": "classifier texts explain",
    "kbgate.pipelines.providers:mention_providers": "",
    "kbgate.pipelines.reports.pages:ReportFile": "overwrite",
    "kbgate.pipelines.serving.app:create_app": "classifier",
    "kbgate.pipelines.serving.server:ServerOptions": "port",
    "kbgate.pipelines.serving.server:serve": "model kb options",
    "kbgate.pipelines.train:cross_validate": "files folds seeds kb settings options",
    "kbgate.pipelines.train:train": "files output dev kb settings cnprobase overwrite options",
    "kbgate.pipelines.train_joint:train_joint": "grid output kb settings resume overwrite",
}


@pytest.mark.parametrize(("name", "parameters"), PARAMETERS_BY_NAME.items())
def test_documented_name_imports_with_documented_parameters(name, parameters):
    target = pkgutil.resolve_name(name)
    if parameters:
        assert set(parameters.split()) <= set(inspect.signature(target).parameters)
