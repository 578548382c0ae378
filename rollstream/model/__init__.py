"""Loading a model, packing prefix trees and computing log-probs."""
