"""Typed settings, read from flags and YAML. Nothing here imports torch."""

from plait.config.commands import ChatConfig, Config, EvalConfig, ExportConfig, VerifyConfig

__all__ = ["ChatConfig", "Config", "EvalConfig", "ExportConfig", "VerifyConfig"]
