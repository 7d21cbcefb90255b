"""From the patched trees and the official wheel to ours."""
